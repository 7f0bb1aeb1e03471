//! Runs the rig's commands in a guest.

fn main() -> std::io::Result<()> {
    nestedsgx_rig::guest::serve()
}

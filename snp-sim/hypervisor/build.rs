fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/image.ld");
    for argument in [
        "-nostdlib",
        "-static-pie",
        "-Wl,--build-id=none",
        "-T",
        script,
    ] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    println!("cargo::rerun-if-changed=image.ld");
}

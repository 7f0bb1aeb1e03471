//! The driver's agreement with `abi`. The tests that load it are in `tests/`.

mod client;
mod facts;
mod header;
mod layers;
mod mainline;
mod objects;

use std::path::Path;

fn driver_folder() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

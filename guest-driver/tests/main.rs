//! The driver's agreement with `abi`, and its loading. The tests with enclaves are in `tests/`.

mod client;
mod facts;
mod header;
mod layers;
mod loading_in_vm;
mod objects;

use std::path::Path;

fn driver_folder() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

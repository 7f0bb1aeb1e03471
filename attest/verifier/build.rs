//! Tells the tests which folders of public evidence lie beside the checkout. The library does not
//! depend on them.

use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    for name in ["snp-reports", "wrapped-evidence"] {
        let cfg = format!("has_{}", name.replace('-', "_"));
        println!("cargo::rustc-check-cfg=cfg({cfg})");
        let folder = format!("../../../shared/{name}");
        // To watch a folder that is absent would make every build compile the crate again.
        if Path::new(&folder).is_dir() {
            println!("cargo::rerun-if-changed={folder}");
            println!("cargo::rustc-cfg={cfg}");
        }
    }
}

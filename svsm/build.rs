fn main() {
    println!("cargo::rerun-if-changed=link.ld");
    let script = concat!("-T", env!("CARGO_MANIFEST_DIR"), "/link.ld");
    for argument in [
        "-nostdlib",
        "-static",
        "-no-pie",
        "-Wl,--build-id=none,-z,norelro",
        script,
    ] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}

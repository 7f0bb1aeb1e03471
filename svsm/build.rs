fn main() {
    println!("cargo::rerun-if-changed=link.ld");
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("Cargo sets it");
    let script = format!("-T{folder}/link.ld");
    // `ring` depends on the `libc` crate, which asks for these. Empty ones are found first, so nothing
    // of the host's can enter the image.
    let out = std::env::var("OUT_DIR").expect("Cargo sets it");
    for name in ["c", "m", "dl", "rt", "util", "pthread"] {
        std::fs::write(format!("{out}/lib{name}.a"), "!<arch>\n").expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-link-arg-bins=-L{out}");
    for argument in [
        "-nostdlib",
        "-static",
        "-no-pie",
        "-Wl,--build-id=none,-z,norelro",
        &script,
    ] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}

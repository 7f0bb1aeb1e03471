fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsgx_dcap_quoteverify.so.1");
}

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsgx_dcap_ql.so.1");
}

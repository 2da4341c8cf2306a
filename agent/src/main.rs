fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_only_built_in_resolvers();
    shunt::cli::main()
}

/// A static glibc crashes if nsswitch.conf has it load a module that was built for the host's own glibc.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_only_built_in_resolvers() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const libc::c_char, services: *const libc::c_char) -> libc::c_int;
    }
    // SAFETY: both are C strings, and no other thread exists yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

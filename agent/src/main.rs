fn main() -> std::process::ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_only_built_in_resolvers();
    #[cfg(target_env = "gnu")]
    keep_the_heap_small();
    shunt::cli::main()
}

/// By default each thread keeps the memory that it has freed, and large blocks stop going back to the kernel.
#[cfg(target_env = "gnu")]
fn keep_the_heap_small() {
    for (setting, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 1 << 20)] {
        // SAFETY: it takes plain numbers, and no other thread exists yet.
        unsafe { libc::mallopt(setting, value) };
    }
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

//! Keeps the agent's heap close to what it uses.

/// By default each thread keeps the memory that it has freed, and large blocks stop going back to the kernel.
pub fn keep_the_heap_small() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 1 << 20)] {
        // SAFETY: it takes plain numbers.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Much of the heap serves only to start.
pub fn release_what_start_up_used() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a plain number.
    unsafe {
        libc::malloc_trim(0)
    };
}

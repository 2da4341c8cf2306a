//! Keeps the agent's resident memory close to what it uses.

use std::fs;

/// By default each thread keeps the memory that it has freed, and large blocks stop going back to the kernel.
pub fn keep_the_heap_small() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 1 << 20)] {
        // SAFETY: it takes plain numbers.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Most of the code, and much of the heap, serves only to start. Code that is needed again comes back from the page cache.
pub fn release_what_start_up_used() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a plain number.
    unsafe {
        libc::malloc_trim(0)
    };
    for (start, end) in fs::read_to_string("/proc/self/maps").unwrap_or_default().lines().filter_map(unmodified_range) {
        // SAFETY: the range maps a file and was never writable, so the same bytes come back when it is next read.
        unsafe { libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_DONTNEED) };
    }
}

/// A file's code, or its first segment. Its later read-only segments may hold relocations.
fn unmodified_range(mapping: &str) -> Option<(usize, usize)> {
    let [range, permissions, offset, _device, inode, ..] = mapping.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_unmodified = permissions == "r-xp" || permissions == "r--p" && usize::from_str_radix(offset, 16) == Ok(0);
    let (start, end) = range.split_once('-').filter(|_| is_unmodified && inode != "0")?;
    usize::from_str_radix(start, 16).ok().zip(usize::from_str_radix(end, 16).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_file_can_restore_is_released() {
        let released = [
            "1000-2000 r--p 00000000 fe:00 77 /usr/bin/shunt",
            "2000-5000 r-xp 00001000 fe:00 77 /usr/bin/shunt",
            "5000-6000 r--p 00004000 fe:00 77 /usr/bin/shunt",
            "6000-7000 rw-p 00005000 fe:00 77 /usr/bin/shunt",
            "7000-8000 r--p 00000000 00:00 0",
            "8000-9000 r-xp 00000000 00:00 0 [vdso]",
            "9000-a000 r--s 00000000 00:0f 42 anon_inode:bpf-map",
        ];
        let released: Vec<_> = released.into_iter().filter_map(unmodified_range).collect();
        assert_eq!(released, [(0x1000, 0x2000), (0x2000, 0x5000)]);
    }
}

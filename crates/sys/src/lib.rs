//! The calls into Linux and its C library that no crate wraps safely. All of sliceprof's `unsafe` is here.

mod pidfd;

pub use pidfd::exit_status;

/// Gives freed memory back to the system. glibc would keep it for the thread that took it.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    {
        // SAFETY: this is glibc's signature, and the call is sound with any argument and on any thread.
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}

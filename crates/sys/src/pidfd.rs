//! The exit status of a process that is not our child. No crate wraps this `ioctl` of Linux 6.15 yet.

use std::os::fd::BorrowedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

/// The first version of `struct pidfd_info` in `linux/pidfd.h`.
#[repr(C)]
#[derive(Default)]
struct Info {
    mask: u64,
    cgroup: u64,
    ids: [u32; 11],
    exit_code: i32,
}

const PIDFD_GET_INFO: Opcode = opcode::read_write::<Info>(0xFF, 11);
const PIDFD_INFO_EXIT: u64 = 1 << 3;

/// `None` until its parent has waited for it, and on older kernels. `pidfd` must be a process's descriptor.
pub fn exit_status(pidfd: BorrowedFd) -> Option<ExitStatus> {
    let mut info = Info { mask: PIDFD_INFO_EXIT, ..Info::default() };
    // SAFETY: the opcode states the size of `Info`, so the kernel writes no more, and any bits are a valid `Info`.
    unsafe { ioctl(pidfd, Updater::<PIDFD_GET_INFO, Info>::new(&mut info)) }.ok()?;
    (info.mask & PIDFD_INFO_EXIT != 0).then(|| ExitStatus::from_raw(info.exit_code))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_the_kernels() {
        assert_eq!((size_of::<Info>(), std::mem::offset_of!(Info, exit_code)), (64, 60));
    }
}

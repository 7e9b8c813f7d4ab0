//! PID 1 of a pod whose containers share their processes. It reaps orphans, and does nothing else.
//!
//! The pod can see this process's files, so it must need none: no loader and no libc. That is why
//! it is not a subcommand of farnode.

#![no_std]
#![no_main]

use core::{arch::asm, panic::PanicInfo};

const SIGCHLD: usize = 17;
const SIGNAL_SET_BYTES: usize = 8;

/// The kernel's `struct sigaction`, with the handler SIG_IGN. While SIGCHLD has that, the kernel
/// reaps a process's children for it.
static IGNORE: [usize; 4] = [1, 0, 0, 0];

#[unsafe(no_mangle)]
extern "C" fn _start() -> ! {
    let action = IGNORE.as_ptr() as usize;
    // SAFETY: the first call only reads `IGNORE`, and the second is given no memory.
    unsafe {
        system_call(RT_SIGACTION, [SIGCHLD, action, 0, SIGNAL_SET_BYTES]);
        loop {
            // With no descriptors and no timeout, this sleeps until the process is killed.
            system_call(PPOLL, [0; 4]);
        }
    }
}

#[cfg(target_arch = "x86_64")]
const RT_SIGACTION: usize = 13;
#[cfg(target_arch = "x86_64")]
const PPOLL: usize = 271;

#[cfg(target_arch = "x86_64")]
unsafe fn system_call(number: usize, [a, b, c, d]: [usize; 4]) {
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => _,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d,
            lateout("rcx") _, lateout("r11") _,
        );
    }
}

#[cfg(target_arch = "aarch64")]
const RT_SIGACTION: usize = 134;
#[cfg(target_arch = "aarch64")]
const PPOLL: usize = 73;

#[cfg(target_arch = "aarch64")]
unsafe fn system_call(number: usize, [a, b, c, d]: [usize; 4]) {
    unsafe {
        asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") a => _, in("x1") b, in("x2") c, in("x3") d,
        );
    }
}

#[panic_handler]
fn panic(_: &PanicInfo) -> ! {
    loop {}
}

//! Switching between stacks. A suspended context is a stack pointer, with the callee-saved registers above it.

use std::arch::naked_asm;

/// Suspends the caller into `save` and resumes `target`.
///
/// # Safety
/// `target` comes from `prepare` or from an earlier `switch`, and has not been resumed since.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
pub unsafe extern "C" fn switch(save: *mut usize, target: usize) {
    naked_asm!(
        "push rbp; push rbx; push r12; push r13; push r14; push r15",
        "mov [rdi], rsp",
        "mov rsp, rsi",
        "pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp",
        "ret",
    )
}

/// The words of a fresh frame, and which of them is the return address. The last stands for the entry's caller.
#[cfg(target_arch = "x86_64")]
const FRAME: (usize, usize) = (8, 6);

/// Suspends the caller into `save` and resumes `target`.
///
/// # Safety
/// `target` comes from `prepare` or from an earlier `switch`, and has not been resumed since.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
pub unsafe extern "C" fn switch(save: *mut usize, target: usize) {
    naked_asm!(
        "stp x29, x30, [sp, #-160]!",
        "stp x19, x20, [sp, #16]\n stp x21, x22, [sp, #32]\n stp x23, x24, [sp, #48]",
        "stp x25, x26, [sp, #64]\n stp x27, x28, [sp, #80]",
        "stp d8, d9, [sp, #96]\n stp d10, d11, [sp, #112]\n stp d12, d13, [sp, #128]\n stp d14, d15, [sp, #144]",
        "mov x2, sp\n str x2, [x0]\n mov sp, x1",
        "ldp x19, x20, [sp, #16]\n ldp x21, x22, [sp, #32]\n ldp x23, x24, [sp, #48]",
        "ldp x25, x26, [sp, #64]\n ldp x27, x28, [sp, #80]",
        "ldp d8, d9, [sp, #96]\n ldp d10, d11, [sp, #112]\n ldp d12, d13, [sp, #128]\n ldp d14, d15, [sp, #144]",
        "ldp x29, x30, [sp], #160",
        "ret",
    )
}

#[cfg(target_arch = "aarch64")]
const FRAME: (usize, usize) = (20, 1);

/// A context that starts in `entry`.
///
/// # Safety
/// `top` is 16-byte aligned and ends a writable stack that nothing else uses.
pub unsafe fn prepare(top: usize, entry: extern "C" fn() -> !) -> usize {
    let (words, return_slot) = FRAME;
    let frame = (top - words * size_of::<usize>()) as *mut usize;
    // SAFETY: the frame lies at the top of the caller's stack.
    unsafe {
        frame.write_bytes(0, words);
        frame.add(return_slot).write(entry as usize);
    }
    frame as usize
}

//! Turns a kernel's crash into an error. Signals raised outside a kernel go to whoever handled them before.

use std::sync::OnceLock;

use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP, c_int, c_void, siginfo_t};

use super::block::{Fault, abandon};

const SIGNALS: [c_int; 5] = [SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE];

static PREVIOUS: OnceLock<[libc::sigaction; SIGNALS.len()]> = OnceLock::new();

pub fn install() {
    PREVIOUS.get_or_init(|| {
        // SAFETY: an all-zero `sigaction` is valid, and `handle` has the signature that SA_SIGINFO asks for.
        SIGNALS.map(|signal| unsafe {
            let (mut action, mut previous): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
            action.sa_sigaction = handle as *const () as usize;
            // The handler does not return to a kernel, so it must leave the signal unblocked.
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
            libc::sigaction(signal, &action, &mut previous);
            previous
        })
    });
}

extern "C" fn handle(number: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the system passes a valid `info`.
    let (address, was_sent) = unsafe { ((*info).si_addr() as usize, (*info).si_code <= 0) };
    if !was_sent {
        abandon(Fault::Signal { number, address });
    }
    let previous = PREVIOUS.get().zip(SIGNALS.iter().position(|&signal| signal == number));
    // SAFETY: these calls are safe in a handler. A faulting instruction runs again under the restored action.
    unsafe {
        match previous {
            Some((actions, index)) => _ = libc::sigaction(number, &actions[index], std::ptr::null_mut()),
            None => _ = libc::signal(number, libc::SIG_DFL),
        }
        if was_sent {
            libc::raise(number);
        }
    }
}

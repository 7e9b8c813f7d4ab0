//! A leader that has lost its term starts again in place, as a standby, so that nothing of the term
//! survives.

use std::{
    io,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::Command,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

/// Carries the identity over, so that the process need not wait out its own Lease.
const IDENTITY_VARIABLE: &str = "FARNODE_INTERNAL_IDENTITY";

/// Set once this process has lost its term.
static DEPOSED_IDENTITY: OnceLock<String> = OnceLock::new();
/// Set by SIGTERM and SIGINT.
static STOP_ASKED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
/// Once this is set, those signals end the process at once, since nothing else would heed them.
static RESTARTING: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Returns the identity from before a restart.
pub fn earlier_identity() -> Option<String> {
    std::env::var(IDENTITY_VARIABLE).ok()
}

/// Keeps a signal to stop from being lost in a restart, since it can come just as the term ends.
/// Call this only once the process handles SIGTERM and SIGINT: it replaces their default action.
pub fn notice_signals() {
    for signal in [SIGTERM, SIGINT] {
        let _ = flag::register(signal, STOP_ASKED.clone());
        let _ = flag::register_conditional_default(signal, RESTARTING.clone());
    }
}

/// Has [`restart_if_deposed`] restart the process, under the same identity.
pub fn request(identity: &str) {
    let _ = DEPOSED_IDENTITY.set(identity.to_owned());
}

/// Replaces the process with a new run of the same command, if it has lost its term and has not
/// been asked to stop. Otherwise it returns `Ok`. It returns an error if the program cannot be run.
///
/// No other thread may be writing to a socket, because SIGPIPE is fatal from here on.
pub fn restart_if_deposed() -> io::Result<()> {
    let Some(identity) = DEPOSED_IDENTITY.get() else {
        return Ok(());
    };
    // In this order, every signal is either seen by the check or ends the process.
    RESTARTING.store(true, Ordering::SeqCst);
    if STOP_ASKED.load(Ordering::SeqCst) {
        return Ok(());
    }

    let mut args = std::env::args_os();
    let name = args.next().unwrap_or_default();
    let error = Command::new(own_program()?)
        .arg0(name)
        .args(args)
        .env(IDENTITY_VARIABLE, identity)
        .exec();
    Err(error)
}

fn own_program() -> io::Result<PathBuf> {
    // This link leads to the running program even if its file has been replaced since.
    let link = PathBuf::from("/proc/self/exe");
    if link.exists() {
        Ok(link)
    } else {
        std::env::current_exe()
    }
}

//! A leader that has lost its term starts again in place, as a standby, so that nothing of the term survives.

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

static DEPOSED: OnceLock<String> = OnceLock::new();
static STOP_ASKED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static RESTARTING: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Returns the identity from before a restart.
pub fn earlier_identity() -> Option<String> {
    std::env::var(IDENTITY_VARIABLE).ok()
}

/// A signal to stop can come in the same instant as the end of the term, and must not be lost in the restart. Call
/// it once the process handles these signals, since it replaces their default.
pub fn notice_signals() {
    for signal in [SIGTERM, SIGINT] {
        let _ = flag::register(signal, STOP_ASKED.clone());
        let _ = flag::register_conditional_default(signal, RESTARTING.clone());
    }
}

pub fn request(identity: &str) {
    let _ = DEPOSED.set(identity.to_owned());
}

/// No other thread may be writing to a socket: SIGPIPE is fatal from here on.
pub fn restart_if_deposed() -> io::Result<()> {
    RESTARTING.store(DEPOSED.get().is_some(), Ordering::SeqCst);
    let Some(identity) = DEPOSED.get().filter(|_| !STOP_ASKED.load(Ordering::SeqCst)) else {
        return Ok(());
    };
    let mut args = std::env::args_os();
    let name = args.next().unwrap_or_default();
    // This link holds even if the file has been replaced since.
    let own = PathBuf::from("/proc/self/exe");
    let program = if own.exists() {
        own
    } else {
        std::env::current_exe()?
    };
    Err(Command::new(program)
        .arg0(name)
        .args(args)
        .env(IDENTITY_VARIABLE, identity)
        .exec())
}

//! The system calls that move a thread to other namespaces.

use std::{fs::File, io, os::fd::AsFd};

use rustix::{
    mount::{MountPropagationFlags, mount_change},
    thread::{self, LinkNameSpaceType, UnshareFlags},
};

/// Moves to a new mount namespace, none of whose mounts reach the machine's.
pub fn unshare_mounts() -> io::Result<()> {
    unshare(UnshareFlags::NEWNS)?;
    stop_mount_propagation()
}

/// Keeps this namespace's new mounts from reaching the machine's. The machine's still reach it.
pub fn stop_mount_propagation() -> io::Result<()> {
    let flags = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    Ok(mount_change("/", flags)?)
}

/// Moves the calling thread to new namespaces.
#[allow(unsafe_code)]
pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: only a private table of descriptors is unsound, and that flag is taken out.
    Ok(unsafe { thread::unshare_unsafe(namespaces - UnshareFlags::FILES) }?)
}

/// Moves the calling thread into a network namespace.
pub fn enter_network(network: &File) -> io::Result<()> {
    thread::move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
    Ok(())
}

/// Does short work on a thread of its own, which may change its namespaces, and waits for it.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let runtime = tokio::runtime::Handle::current();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            let _in_runtime = runtime.enter();
            work()
        })?;
        thread
            .join()
            .map_err(|_| io::Error::other("a thread panicked"))?
    })
}

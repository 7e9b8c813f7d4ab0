//! node-net: the process that sets up the node's network, and serves `--forward`.
//!
//! Its main thread is in that network, and listens there. A second thread stays in the machine's,
//! and dials from there. Pods reach each other through the kernel, and need neither.

use std::{
    fs::{self, File},
    io,
    time::Duration,
};

use farnode_core::error::if_present;
use farnode_pod_runner::files;
use farnode_server::Address;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tokio::{
    net::{TcpListener, UnixListener},
    runtime::Handle,
    time::sleep,
};

use super::{
    access::NodeAccess,
    links::Netlink,
    network_settings::{Forward, NetworkSettings},
    switch::enter_network,
};
use crate::{
    error::ActionContext,
    layout::{Layout, read_json},
    pidfd::{Pidfd, listener_pid},
};

/// How often it checks that its state directory is still there.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// How long a forward's target gets to accept a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a killed node-net gets to exit.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs until it is killed, or its state directory is deleted.
pub async fn run(access: &NodeAccess) -> io::Result<()> {
    let layout = &access.layout;
    // Leave the provider's session, so that its Ctrl-C does not reach this.
    let _ = rustix::process::setsid();
    let namespaces = access.enter()?;
    // A change of user closes a process's part of /proc, through which pasta enters the network.
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    farnode_server::raise_file_limit();

    let lock = File::create(layout.node_net_lock())?;
    lock.try_lock()
        .map_err(|_| io::Error::other("another node-net is running"))?;
    let settings: NetworkSettings =
        read_json(&layout.network_settings())?.ok_or(io::ErrorKind::NotFound)?;

    // The dialler's thread must start now, while this one is still in the machine's network.
    let dialler = start_dialler()?;
    enter_network(&namespaces.network).cannot("enter the node's network")?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")
        .cannot("turn on forwarding in the node's network")?;
    let own_addresses = settings.forwards.iter().map(|forward| *forward.inside.ip());
    Netlink::open()?
        .set_up_node(settings.range, own_addresses)
        .await?;

    for forward in settings.forwards {
        let listener = std::net::TcpListener::bind(forward.inside)
            .cannot(format_args!("listen on {}", forward.inside))?;
        listener.set_nonblocking(true)?;
        dialler.spawn(serve_forward(listener, forward));
    }

    // This socket comes last, since an answer on it tells the provider that the network is ready.
    let listener = UnixListener::from_std(files::listen(&layout.node_net_socket())?)?;
    let state_dir_deleted = async {
        while fs::exists(layout.network_settings()).unwrap_or(true) {
            sleep(CHECK_INTERVAL).await;
        }
    };
    tokio::select! {
        never = namespaces.share(listener) => never,
        () = state_dir_deleted => Ok(()),
    }
}

/// Starts a thread whose runtime stays in the calling thread's present network.
fn start_dialler() -> io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

/// Relays each pod's connection to the forward's target.
async fn serve_forward(listener: std::net::TcpListener, forward: Forward) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let target = Address::Tcp {
        host: forward.host,
        port: forward.port,
    };
    loop {
        let Ok((mut pod, _)) = listener.accept().await else {
            // The process is out of descriptors. Wait for some to be closed.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let target = target.clone();
        // The task needs no owner, since it ends with its connections.
        tokio::spawn(async move {
            pod.set_nodelay(true)?;
            // A pod's network can vanish without closing its connections.
            rustix::net::sockopt::set_socket_keepalive(&pod, true)?;
            let mut server = tokio::time::timeout(CONNECT_TIMEOUT, target.connect()).await??;
            tokio::io::copy_bidirectional(&mut pod, &mut server).await
        });
    }
}

/// Ends the state directory's node-net, if it has one, and waits until that has gone.
pub async fn stop(layout: &Layout) -> io::Result<()> {
    let gone = async {
        if let Some(socket) = files::connect(&layout.node_net_socket())?
            && let Some(process) = Pidfd::open(listener_pid(&socket)?)?
        {
            process.kill().await?;
        }
        // A node-net that is ending by itself no longer listens, but may still hold the lock.
        if let Some(lock) = if_present(File::open(layout.node_net_lock()))? {
            while lock.try_lock().is_err() {
                sleep(Duration::from_millis(10)).await;
            }
        }
        Ok(())
    };
    tokio::time::timeout(STOP_TIMEOUT, gone)
        .await
        .map_err(|_| io::Error::other("node-net did not stop"))?
}

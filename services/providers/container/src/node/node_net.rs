//! node-net: the process that sets up the node's network, and serves Services, DNS and `--forward`.
//!
//! Its main thread is in that network, where pasta finds it. Pods reach each other through the
//! kernel, and do not need it.

use std::{
    fs::{self, File},
    io,
    sync::Arc,
    time::Duration,
};

use farnode_core::error::if_present;
use farnode_pod_runner::files;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tokio::{
    net::{TcpListener, TcpStream, UnixListener},
    time::{sleep, timeout},
};

use super::{
    access::NodeAccess,
    dial,
    links::Netlink,
    network_settings::{Forward, NetworkSettings},
    services::ServiceServer,
    switch::enter_network,
};
use crate::{
    error::ActionContext,
    layout::{Layout, read_json},
    pidfd::{Pidfd, listener_pid},
    relay::{Networks, Place, Side, tcp},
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

    let networks = Networks::start(&namespaces.network)
        .await
        .cannot("enter the node's network")?;
    enter_network(&namespaces.network).cannot("enter the node's network")?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")
        .cannot("turn on forwarding in the node's network")?;
    // All clients of an endpoint share the node's source ports, which would run out while they rest.
    fs::write("/proc/sys/net/ipv4/tcp_tw_reuse", "1")
        .cannot("set tcp_tw_reuse in the node's network")?;
    let netlink = Netlink::open()?;
    netlink
        .set_up_node(settings.range, settings.forwarded_addresses())
        .await?;

    for forward in &settings.forwards {
        let listening = networks.listen(Place::in_node(forward.inside)).await;
        let listener = listening.cannot(format_args!("listen on {}", forward.inside))?;
        tokio::spawn(serve_forward(listener, forward.clone(), networks.clone()));
    }
    let services = ServiceServer::start(layout, Arc::new(settings), &networks, netlink).await?;
    let diallers = UnixListener::from_std(files::listen(&layout.dial_socket())?)?;

    // This socket comes last, since an answer on it tells the provider that the network is ready.
    let listener = UnixListener::from_std(files::listen(&layout.node_net_socket())?)?;
    let state_dir_deleted = async {
        while fs::exists(layout.network_settings()).unwrap_or(true) {
            sleep(CHECK_INTERVAL).await;
        }
    };
    tokio::select! {
        never = namespaces.share(listener) => never,
        never = services.run() => never,
        never = dial::hand_out_sockets(diallers) => never,
        () = state_dir_deleted => Ok(()),
    }
}

/// Relays each pod's connection to the forward's target.
async fn serve_forward(listener: TcpListener, forward: Forward, networks: Networks) {
    let handle = |pod, _| {
        let networks = networks.clone();
        let target = (forward.host.clone(), forward.port);
        // The host may be a name, so the whole dial is made from the machine's network.
        let dial = async {
            timeout(CONNECT_TIMEOUT, TcpStream::connect(target))
                .await??
                .into_std()
        };
        async move {
            let server = networks.run_in(Side::Machine, dial).await;
            tcp::join(pod, server.and_then(TcpStream::from_std).ok()).await;
        }
    };
    tcp::accept_all(listener, handle).await;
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
    timeout(STOP_TIMEOUT, gone)
        .await
        .map_err(|_| io::Error::other("node-net did not stop"))?
}

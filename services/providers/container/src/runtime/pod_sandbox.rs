//! What a pod's containers share: its network, host name, devices, /dev/shm and emptyDirs in memory.

use std::{
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io,
    net::Ipv4Addr,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use farnode_pod::resolver;
use farnode_pod_runner::{
    files::{private_dir, remove_tree},
    runtime::Events,
};
use farnode_proto::provider::{Dns, HostNames, Pod};
use rustix::{
    mount::{UnmountFlags, unmount},
    thread::UnshareFlags,
};
use tokio::task::JoinSet;

use super::{
    attached, context::RuncPodContext, devices, host_ports, memory, size_limits, sysctls,
    tmpfs::mount_tmpfs,
};
use crate::{
    devices::allocation::PodDevices,
    error::ActionContext,
    node::{
        links::Netlink,
        pasta,
        switch::{enter_network, on_own_thread, unshare},
    },
};

/// The names of the files that each container gets in /etc.
pub const ETC_FILES: [&str; 3] = ["hosts", "resolv.conf", "hostname"];

/// What is set up once for a pod, before its first container.
pub struct PodSandbox {
    /// The pod's network namespace.
    pub network: File,
    pub ip: Ipv4Addr,
    pub hostname: String,
    /// The directory that has [`ETC_FILES`], `shm`, and a directory for each run.
    pub dir: PathBuf,
    pub devices: PodDevices,
    _host_ports: JoinSet<()>,
}

impl PodSandbox {
    /// Sets the pod up. After an error it can be called again.
    pub async fn create(
        context: &Arc<RuncPodContext>,
        pod: &Pod,
        events: &dyn Events,
    ) -> io::Result<Self> {
        let names = resolver::host_names(pod, &context.spec, &context.settings.cluster_domain);
        resolver::check_length(&names).map_err(io::Error::other)?;
        rustix::system::sethostname(names.kernel.as_bytes()).cannot("set the host name")?;
        let devices = devices::obtain(context, pod, events).await?;
        if !pod.claims.is_empty() {
            let context = context.clone();
            let pod = pod.clone();
            tokio::task::spawn_blocking(move || attached::give_claims_to_group(&context, &pod))
                .await??;
        }
        let (network, ip) = create_network(context, pod).await?;

        let dir = context.dir.0.join("work");
        let _ = unmount(dir.join("shm"), UnmountFlags::DETACH);
        // An earlier supervisor may have left writable layers.
        remove_tree(&dir)?;
        private_dir(&dir)?;

        write_etc_files(&dir, pod, &names, ip, context.settings.pod_range.gateway())?;
        mount_tmpfs(&dir.join("shm"), "mode=1777,size=64m")?;
        mount_memory_volumes(context, pod)?;
        Ok(Self {
            network,
            ip,
            hostname: names.kernel,
            dir,
            devices,
            _host_ports: host_ports::serve(context, ip, events).await?,
        })
    }
}

fn write_etc_files(
    dir: &Path,
    pod: &Pod,
    names: &HostNames,
    ip: Ipv4Addr,
    gateway: Ipv4Addr,
) -> io::Result<()> {
    // These are in the order of `ETC_FILES`.
    let contents = [
        resolver::hosts_file(pod, names, &ip.to_string()),
        resolver::resolv_conf(pod, &machine_resolver(), &gateway.to_string()),
        format!("{}\n", names.kernel),
    ];
    for (name, content) in ETC_FILES.iter().zip(contents) {
        fs::write(dir.join(name), content).cannot(format_args!("write /etc/{name}"))?;
        fs::set_permissions(dir.join(name), fs::Permissions::from_mode(0o644))?;
    }
    Ok(())
}

/// A pod's new network namespace, with connections that configure each end of its link.
struct UnlinkedNetwork {
    node_side: Netlink,
    pod_side: Netlink,
    namespace: File,
}

/// Makes the pod's network namespace, links it to the node's, and returns it with its address.
async fn create_network(context: &RuncPodContext, pod: &Pod) -> io::Result<(File, Ipv4Addr)> {
    let network = on_own_thread(|| {
        enter_network(&context.node.network)?;
        let node_side = Netlink::open()?;
        unshare(UnshareFlags::NEWNET).cannot("make a network namespace")?;
        sysctls::apply(
            &context.spec.security_context.sysctls,
            context.settings.highest_id,
        )?;
        Ok(UnlinkedNetwork {
            node_side,
            pod_side: Netlink::open()?,
            namespace: File::open("/proc/thread-self/ns/net")?,
        })
    })?;

    // The seed comes from the UID, so that a pod tends to get its address back after a reboot.
    let mut hasher = DefaultHasher::new();
    pod.uid.hash(&mut hasher);
    let seed = hasher.finish() as u32;

    let range = context.settings.pod_range;
    let ip = network
        .node_side
        .link_pod(&network.namespace, range, seed)
        .await?;
    network.pod_side.set_up_pod(range, ip).await?;
    Ok((network.namespace, ip))
}

/// The machine's resolver settings, with name servers that a pod can reach.
fn machine_resolver() -> Dns {
    let text = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let mut dns = resolver::parse_resolv_conf(&text);
    dns.nameservers
        .retain(|server| server.parse::<Ipv4Addr>().is_ok_and(|ip| !ip.is_loopback()));
    if dns.nameservers.is_empty() {
        dns.nameservers.push(pasta::NAME_SERVER.to_string());
    }
    dns
}

/// Mounts a tmpfs for each emptyDir in memory, no larger than its own limit or the pod's.
fn mount_memory_volumes(context: &RuncPodContext, pod: &Pod) -> io::Result<()> {
    let ownership = context.ownership();
    let pod_limit = memory::limit_in(&context.spec.resources.limits).or(memory::pod_limit(pod));
    for volume in &context.spec.volumes {
        // The name comes from the manifest's JSON. It is known to be safe in a path only if the
        // contract's own list of volumes has it too.
        let is_listed = pod.volumes.iter().any(|typed| typed.name == volume.name);
        if !volume.is_in_memory() || !is_listed {
            continue;
        }

        let limits = size_limits::limit(volume).into_iter().chain(pod_limit);
        let mut options = format!(
            "mode={:o},gid={}",
            ownership.empty_dir_mode(),
            ownership.fs_group.unwrap_or(0)
        );
        if let Some(size) = limits.min() {
            options += &format!(",size={size}");
        }
        mount_tmpfs(&context.dir.volumes().join(&volume.name), &options)?;
    }
    Ok(())
}

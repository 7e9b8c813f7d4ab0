//! The process that holds the PID namespace of a pod with `shareProcessNamespace`.
//!
//! It runs as a container of its own with an empty root, since the pod's containers can look into
//! it.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    sync::Arc,
};

use farnode_pod::{
    identity::Identity,
    manifest::{Capabilities, SecurityContext},
};
use farnode_pod_runner::stdio::Wiring;
use jiff::Timestamp;
use tokio::sync::Mutex;

use super::{
    bundle::Bundle, config::OciConfig, context::RuncPodContext, pod_sandbox::PodSandbox,
    reaper::ChildGuard, runc::Runc,
};

/// The program of `pause/main.rs`. It is empty on a processor that that is not written for.
const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pause"));

/// A pod's pause process, once a container has needed it. It ends with the supervisor.
#[derive(Default)]
pub struct Pause(Mutex<Option<(ChildGuard, Runc)>>);

impl Pause {
    /// The pod's PID namespace. If somebody has killed the last pause process, and so all of the
    /// pod's containers, this starts another.
    pub async fn namespace(
        &self,
        context: &Arc<RuncPodContext>,
        sandbox: &PodSandbox,
        uid: &str,
    ) -> io::Result<File> {
        let mut running = self.0.lock().await;
        if let Some((pause, _)) = &*running
            && !pause.child.has_exited()
        {
            return pause.child.pid_namespace();
        }
        let (pause, _) = running.insert(start(context, sandbox, uid).await?);
        pause.child.pid_namespace()
    }

    /// Ends the process, and frees what runc has made for it outside the pod's directory.
    pub async fn stop(&self) {
        if let Some((_, runc)) = self.0.lock().await.take() {
            runc.delete().await;
        }
    }
}

async fn start(
    context: &Arc<RuncPodContext>,
    sandbox: &PodSandbox,
    uid: &str,
) -> io::Result<(ChildGuard, Runc)> {
    if PROGRAM.is_empty() {
        return Err(io::Error::other("it needs an x86_64 or aarch64 processor"));
    }
    // No container's name has an underscore.
    let run = format!("_pause-{:x}", Timestamp::now().as_nanosecond());
    let bundle = Bundle::create(sandbox.dir.join(&run), &[])?;
    let path = bundle.root().join("pause");
    fs::write(&path, PROGRAM)?;
    fs::set_permissions(path, Permissions::from_mode(0o555))?;

    let security = SecurityContext {
        capabilities: Capabilities {
            add: Vec::new(),
            drop: vec!["ALL".to_owned()],
        },
        read_only_root_filesystem: true,
        allow_privilege_escalation: Some(false),
        ..Default::default()
    };
    let config = OciConfig {
        identity: Identity::default(),
        security,
        has_id_range: context.has_id_range(),
        env: BTreeMap::new(),
        working_dir: "/".into(),
        network: sandbox.network.as_raw_fd(),
        joined_processes: None,
        binds: Vec::new(),
        hooks: Vec::new(),
    };
    let runc = Runc::new(context.clone(), format!("{uid}-{run}"), bundle, config);
    let (child, _streams) = runc.run(&["/pause".to_owned()], Wiring::default()).await?;
    Ok((child.guard(), runc))
}

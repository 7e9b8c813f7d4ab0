//! Starts a container's command on this machine, under bubblewrap or bare.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use farnode_core::text::one_line;
use farnode_pod::{PrepareError, command};
use farnode_pod_runner::{
    Runtime,
    mounts::{AttachedVolumes, MissingParts, Mounts, absolute, open_below, through_var_run},
    runtime::{Events, Prepared, Started},
    state::PodDir,
    stdio::Wiring,
    volumes::{FileOwner, Ownership, make_dir, make_traversable_dir, write_file},
};
use farnode_proto::provider::{Container, ContainerStatus, Pod};
use farnode_provider_kit::async_trait;
use rustix::{fs::AtFlags, io::Errno};
use tokio::process::Command;

use super::{
    bubblewrap::{self, OwnFiles},
    links,
    sandbox::Init,
};
use crate::{container_id, init_protocol::Spawn, settings::ProcessSettings};

/// The runtime of one pod. It also serves as each prepared run, since there is nothing to prepare.
#[derive(Clone)]
pub struct HostRuntime {
    pub dir: PodDir,
    pub settings: ProcessSettings,
}

/// How a container sees the machine.
struct MachineView {
    /// A command that runs the farnode program with this view.
    farnode: Command,
    home: PathBuf,
    /// The directory below which the container finds its mounts: its `FARNODE_ROOT`.
    root: PathBuf,
    working_dir: PathBuf,
}

#[async_trait]
impl Runtime for HostRuntime {
    /// There are no images, and so nothing to prepare.
    async fn prepare(
        &self,
        _pod: &Pod,
        _spec: &Container,
        _events: &dyn Events,
    ) -> Result<Box<dyn Prepared>, PrepareError> {
        Ok(Box::new(self.clone()))
    }

    fn ips(&self) -> Vec<String> {
        self.settings.ips.clone()
    }

    fn ownership(&self) -> Ownership {
        Ownership {
            user: self.settings.isolation.user,
            ..Default::default()
        }
    }

    fn kill_leftovers(&self, container: &ContainerStatus) {
        container_id::kill_leftovers(container);
    }
}

#[async_trait]
impl Prepared for HostRuntime {
    async fn start(self: Box<Self>, pod: &Pod, spec: &Container) -> io::Result<Started> {
        let init = self.start_init(pod, spec)?;
        let words = command::command_line(pod, spec, &self.settings.ips, &[], &[]);
        let wiring = Wiring {
            stdin: spec.stdin,
            terminal: spec.tty,
        };
        let (process, pid) = match init.spawn(words, wiring).await {
            Ok(spawned) => spawned,
            Err(error) => {
                // If bubblewrap or the init has said why it failed, that is the better error.
                let last_output = init.shut_down().await;
                return Err(last_output.map_or(error, io::Error::other));
            }
        };

        // Under bubblewrap the command's PID is one of the sandbox's own namespace.
        let leader = match self.settings.isolation.bubblewrap {
            Some(_) => init.pid,
            None => pid,
        };
        Ok(Started {
            container_id: container_id::of(leader),
            sandbox: Box::new(init),
            process,
        })
    }
}

impl HostRuntime {
    /// Sets up the run's files, and starts its init. It is not async, so that no other process can
    /// be spawned while the descriptors for bubblewrap are open to inheritance.
    fn start_init(&self, pod: &Pod, spec: &Container) -> io::Result<Init> {
        let user = self.settings.isolation.user;
        let mut mounts = Mounts::prepare(
            &self.dir,
            pod,
            spec,
            &self.ownership(),
            &AttachedVolumes::new(),
        )?;
        let homes = self.dir.0.join("work");
        let home = homes.join(&spec.name);
        make_traversable_dir(&homes, user)?;
        make_dir(&home, 0o700, user.into())?;
        let view = match &self.settings.isolation.bubblewrap {
            Some(program) => self.sandboxed_view(program, pod, spec, &mut mounts, home)?,
            None => self.bare_view(spec, &mounts, home)?,
        };

        let home = view.home.to_string_lossy();
        let root = view.root.to_string_lossy();
        let defaults = [
            ("HOME", &*home),
            ("HOSTNAME", hostname(pod)),
            ("FARNODE_ROOT", &*root),
        ];
        let template = Spawn {
            env: command::environment(pod, spec, &self.settings.ips, defaults)
                .into_iter()
                .collect(),
            directory: view.working_dir,
            user,
            ..Default::default()
        };
        Init::start(view.farnode, template, mounts.termination_log.clone())
    }

    fn sandboxed_view(
        &self,
        program: &Path,
        pod: &Pod,
        spec: &Container,
        mounts: &mut Mounts,
        home: PathBuf,
    ) -> io::Result<MachineView> {
        let own = OwnFiles {
            home,
            hosts: self.dir.run(&spec.name).join("hosts"),
        };
        write_file(
            &own.hosts,
            self.hosts_file(pod).as_bytes(),
            0o644,
            FileOwner::default(),
        )?;

        mounts.follow_var_run();
        mounts.make_mount_points(self.settings.isolation.user)?;
        let working_dir = match spec.working_dir.as_str() {
            "" => bubblewrap::HOME.into(),
            wanted => through_var_run(&absolute(wanted)),
        };
        self.make_working_dir(mounts, &working_dir)?;

        let hostname = hostname(pod);
        let farnode = bubblewrap::command(
            program,
            &self.settings,
            hostname,
            mounts,
            &own,
            &working_dir,
        )?;
        Ok(MachineView {
            farnode,
            home: bubblewrap::HOME.into(),
            root: PathBuf::new(),
            working_dir,
        })
    }

    fn bare_view(
        &self,
        spec: &Container,
        mounts: &Mounts,
        home: PathBuf,
    ) -> io::Result<MachineView> {
        let root = self.dir.run(&spec.name).join("root");
        make_dir(&root, 0o755, FileOwner::default())?;
        links::make(mounts, &root, self.settings.isolation.user)?;

        let mut working_dir = home.clone();
        if !spec.working_dir.is_empty() {
            let wanted = absolute(&spec.working_dir);
            self.make_working_dir(mounts, &wanted)?;
            // A directory of a volume is preferred to the machine's of the same path.
            let in_root = root.join(wanted.strip_prefix("/").unwrap_or(&wanted));
            if in_root.is_dir() {
                working_dir = in_root;
            } else if wanted.is_dir() {
                working_dir = wanted;
            }
        }
        Ok(MachineView {
            farnode: Command::new(&self.settings.program),
            working_dir,
            home,
            root,
        })
    }

    /// Makes a working directory that lies in an emptyDir.
    fn make_working_dir(&self, mounts: &Mounts, path: &Path) -> io::Result<()> {
        let Some((outer, rest)) = mounts.enclosing(path) else {
            return Ok(());
        };
        if !outer.is_untrusted || mounts.binds.iter().any(|bind| bind.target == path) {
            return Ok(());
        }
        // A link of the pod's own is fine here: the init follows it, inside the sandbox.
        let existing = rustix::fs::statat(&outer.handle, rest, AtFlags::SYMLINK_NOFOLLOW);
        if let Err(Errno::NOENT) = existing {
            let missing = MissingParts::directories(self.settings.isolation.user);
            open_below(&outer.handle, rest, missing)?;
        }
        Ok(())
    }

    /// The machine's hosts file, with the pod's own name and aliases.
    fn hosts_file(&self, pod: &Pod) -> String {
        let ip = self
            .settings
            .ips
            .first()
            .map_or("127.0.0.1", String::as_str);
        let machines = fs::read_to_string("/etc/hosts").unwrap_or_default();
        let mut lines = vec![
            machines.trim_end().to_owned(),
            one_line(&format!("{ip} {}", pod.hostname)),
        ];
        lines.extend(pod.host_aliases.iter().map(|alias| one_line(alias)));
        lines.join("\n") + "\n"
    }
}

fn hostname(pod: &Pod) -> &str {
    if pod.hostname.is_empty() {
        &pod.uid
    } else {
        &pod.hostname
    }
}

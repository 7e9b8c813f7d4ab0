//! A supercomputer in namespaces: a login node, a real slurmctld, and two real slurmd.
//!
//! The login node has this machine's network, and so reaches registries on loopback. The controller
//! and the compute nodes share a network with no way out, which Slurm's commands enter through
//! wrappers. Root only makes the login node's namespaces, and [`ACCOUNT`] runs all that is in them.
//! `slurm.conf` has the machines and the partitions.
//!
//! The benchmark includes this module too, so it needs nothing of the harness.

mod packages;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use farnode_dev::{control_plane::wait_until, janitor::Janitor, process::LoggedProcess};
use rustix::process::{Pid, Signal, kill_process};

use super::debian;

/// The user and the group of the site's only account.
pub const ACCOUNT: u32 = 65534;

/// Slurm names a job's GPUs only if they are devices.
const GRES_CONF: &str = "\
NodeName=n2 Name=gpu Type=fake File=/dev/null
NodeName=n2 Name=gpu Type=fake File=/dev/zero
";

/// A running site. Dropping it ends every process in it.
pub struct SlurmSite {
    /// The shared file system. The account owns `home`, `data` and `scratch` in it.
    pub dir: PathBuf,
    /// The `unshare` whose child is the login node's first process.
    login_node: LoggedProcess,
}

/// One run of a wrapped command.
#[derive(Debug)]
pub struct SlurmCall {
    /// When it began, since the epoch.
    pub at: Duration,
    /// Its arguments, with spaces between them.
    pub arguments: String,
}

impl SlurmSite {
    /// Starts a site in `parent`, which is below `/tmp`, and waits until its machines are idle.
    /// `settings` are further lines of `slurm.conf`. The daemons log to `slurm.log` in `parent`.
    pub async fn start(parent: &Path, settings: &str, janitor: &Arc<Janitor>) -> Self {
        let dir = parent.join("site");
        write_files(&dir, settings);
        let mut boot = command_in(&dir, "unshare");
        boot.args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh"])
            .args([&dir.join("etc/boot.sh"), &dir])
            .args([packages::slurm(), packages::apptainer(), debian::busybox()])
            .arg(env!("CARGO_BIN_EXE_farnode"));
        let login_node = LoggedProcess::start("slurm", boot, parent, janitor).unwrap();

        let mut site = Self { dir, login_node };
        let mut sinfo = tokio::process::Command::from(site.as_account("slurm"));
        sinfo.args(["sinfo", "--noheader", "--format=%T"]);
        // Until this file is written, the namespaces may not be there to enter.
        let has_network = site.dir.join("run/cluster.pid");
        let is_idle =
            async || has_network.exists() && sinfo.output().await.unwrap().stdout == b"idle\n";
        let process = std::slice::from_mut(&mut site.login_node);
        wait_until("Slurm", process, is_idle).await.unwrap();
        site
    }

    /// A command that the account runs on the login node. The program is the command's only child.
    ///
    /// `slurm COMMAND` runs one of Slurm's commands past its wrapper.
    pub fn as_account(&self, program: &str) -> Command {
        let namespaces = format!("/proc/{}/ns", self.login_node.pid().unwrap());
        let mut command = command_in(&self.dir, "nsenter");
        command
            .arg(format!("--pid={namespaces}/pid_for_children"))
            .arg(format!("--mount={namespaces}/mnt"))
            .args(["setpriv", "--clear-groups", "--pdeathsig=KILL"])
            .args([format!("--reuid={ACCOUNT}"), format!("--regid={ACCOUNT}")])
            .args(["env", "--chdir"])
            .arg(self.dir.join("home"))
            .arg(program);
        command
    }

    /// The account's `PATH`.
    pub fn path(&self) -> String {
        path_in(&self.dir)
    }

    /// The directory that pods may have as a hostPath.
    pub fn data(&self) -> PathBuf {
        self.dir.join("data")
    }

    /// The lines of a file in [`Self::data`], or none if there is no such file.
    pub fn noted(&self, file: &str) -> Vec<String> {
        let notes = fs::read_to_string(self.data().join(file)).unwrap_or_default();
        notes.lines().map(str::to_owned).collect()
    }

    /// The calls so far of a wrapped command, by the provider and by its jobs.
    pub fn calls(&self, command: &str) -> Vec<SlurmCall> {
        let parse = |line: &str| {
            let (seconds, call) = line.split_once(' ')?;
            let arguments = call.strip_prefix(command)?.trim_start().to_owned();
            let at = Duration::from_secs_f64(seconds.parse().ok()?);
            Some(SlurmCall { at, arguments })
        };
        let log = fs::read_to_string(self.dir.join("run/calls")).unwrap_or_default();
        log.lines().filter_map(parse).collect()
    }

    /// From now on the script runs in place of the command. `"$@"` is the real call.
    pub fn inject(&self, command: &str, script: &str) {
        let draft = self.dir.join(format!("faults/{command}.draft"));
        fs::write(&draft, script).unwrap();
        fs::rename(draft, self.dir.join("faults").join(command)).unwrap();
    }

    /// Undoes [`Self::inject`].
    pub fn mend(&self, command: &str) {
        fs::remove_file(self.dir.join("faults").join(command)).unwrap();
    }
}

impl Drop for SlurmSite {
    fn drop(&mut self) {
        // The first process ends last, so once `unshare` has seen it end, nothing is left.
        let Some(first) = self.login_node.pid().and_then(child_of) else {
            return;
        };
        let _ = kill_process(first, Signal::KILL);
        for _ in 0..3000 {
            if self.login_node.exited().is_some() {
                return;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(std::thread::panicking(), "the site's processes do not end");
    }
}

/// The child of a process that has only one.
pub fn child_of(parent: u32) -> Option<Pid> {
    let is_child = |pid: &i32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{parent}\n"))
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let mut pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Pid::from_raw(pids.find(is_child)?)
}

fn path_in(dir: &Path) -> String {
    format!("{0}/bin:{0}/opt/apptainer/bin:/usr/bin:/bin", dir.display())
}

/// A command with the environment of a login shell at the site in `dir`.
fn command_in(dir: &Path, program: &str) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", path_in(dir))
        .env("HOME", dir.join("home"))
        .env("SLURM_CONF", dir.join("etc/slurm.conf"));
    command
}

fn write_files(dir: &Path, settings: &str) {
    let site = dir.to_str().unwrap();
    let libraries = format!("{site}/opt/slurm/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let slurm_conf = include_str!("slurm.conf")
        .replace("@SITE@", site)
        .replace("@LIBRARIES@", &libraries);
    let library_path = format!("export LD_LIBRARY_PATH={libraries}/slurm-wlm:{libraries}\n");

    for below in ["bin", "etc", "faults"] {
        fs::create_dir_all(dir.join(below)).unwrap();
    }
    for (name, content) in [
        ("boot.sh", include_str!("boot.sh")),
        ("cluster.sh", include_str!("cluster.sh")),
        ("compute-node.sh", include_str!("compute-node.sh")),
        ("slurm.sh", include_str!("slurm.sh")),
        ("wrapper.sh", include_str!("wrapper.sh")),
        ("libraries.sh", &library_path),
        ("slurm.conf", &format!("{slurm_conf}{settings}\n")),
        ("cgroup.conf", "CgroupPlugin=cgroup/v1\n"),
        ("gres.conf", GRES_CONF),
    ] {
        fs::write(dir.join("etc").join(name), content).unwrap();
    }
}

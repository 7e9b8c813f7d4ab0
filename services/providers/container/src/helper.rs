//! The provider's other processes, as hidden subcommands of the farnode binary.
//!
//! Each is started as `/proc/self/exe`, so it is of the same build as whoever starts it, even after
//! an upgrade. All must begin on one thread, since only such a process can change its user
//! namespace.

use std::{
    io::{self, Read, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use farnode_images::PullSettings;
use farnode_pod_runner::{files, state::PodDir};
use rustix::thread::UnshareFlags;

pub use crate::subprocess::SUBCOMMAND;
use crate::{
    error::ActionContext,
    layout::read_json,
    node::{self, access::NodeAccess, node_net, switch::unshare},
    puller, runtime,
    subprocess::{helper_command, run_to_end},
};

/// Which of the processes to be.
#[derive(Debug, clap::Args)]
pub struct ContainerHelperArgs {
    #[command(subcommand)]
    task: HelperTask,
}

#[derive(Debug, clap::Subcommand)]
enum HelperTask {
    /// Fail, saying what to try, if this machine cannot run containers
    Check,
    /// Make a user and a network namespace, and hold them until the input ends
    Unshare,
    /// Try what pods will do, in the node
    Trial { access: NodeAccess, runc: PathBuf },
    /// Hold the node's network
    NodeNet { access: NodeAccess },
    /// Start a pod's supervisor, in namespaces of its own
    Launch {
        access: NodeAccess,
        settings: String,
        dir: PathBuf,
    },
    /// Be that supervisor
    Supervisor { settings: String, dir: PathBuf },
    /// Pull one image
    Pull,
    /// Bring the image store down to its limit
    Collect { access: NodeAccess },
    /// Delete a tree that holds files of subordinate ids
    Remove { access: NodeAccess, path: PathBuf },
}

/// Does one task. Call it on a runtime that has started no thread yet.
///
/// The caller must print an error to its standard error, where the process that started the helper
/// reads it.
pub async fn run(args: ContainerHelperArgs) -> io::Result<()> {
    // `ps` and `top` would call it "exe".
    rustix::thread::set_name(c"farnode")?;
    match args.task {
        HelperTask::Check => node::check_machine().map_err(io::Error::other),
        HelperTask::Unshare => hold_new_namespaces(),
        HelperTask::Trial { access, runc } => run_trial(&access, &runc),
        HelperTask::NodeNet { access } => node_net::run(&access).await,
        HelperTask::Launch {
            access,
            settings,
            dir,
        } => launch_supervisor(&access, &settings, &dir),
        HelperTask::Supervisor { settings, dir } => {
            runtime::supervise(serde_json::from_str(&settings)?, PodDir(dir)).await
        }
        HelperTask::Pull => puller::run().await,
        HelperTask::Collect { access } => collect_images(&access),
        HelperTask::Remove { access, path } => {
            access.enter()?;
            files::remove_tree(&path)
        }
    }
}

/// Writes a line once the namespaces exist, and then holds them until the input ends.
fn hold_new_namespaces() -> io::Result<()> {
    unshare(UnshareFlags::NEWUSER)?;
    unshare(UnshareFlags::NEWNET)?;
    io::stdout().write_all(b"\n")?;
    io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

/// Fails unless the node's root can run runc, and can mount a container's root file system.
fn run_trial(access: &NodeAccess, runc: &Path) -> io::Result<()> {
    access.enter()?;
    run_to_end(Command::new(runc).arg("--version"))
        .cannot(format_args!("run {} as the node's root", runc.display()))?;
    runtime::try_mounts(&access.layout)
}

/// Starts a supervisor in new namespaces, and returns without waiting for it.
fn launch_supervisor(access: &NodeAccess, settings: &str, dir: &Path) -> io::Result<()> {
    let node = access.enter()?;
    let pod_namespaces =
        UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    unshare(pod_namespaces).cannot("make the pod's namespaces")?;

    // Our first child is PID 1 of the new PID namespace. It gets the descriptor of the node's
    // network namespace in place of a standard output.
    helper_command("supervisor")
        .arg(settings)
        .arg(dir)
        .stdin(Stdio::inherit())
        .stdout(node.network)
        .spawn()?;
    Ok(())
}

fn collect_images(access: &NodeAccess) -> io::Result<()> {
    access.enter()?;
    let settings: PullSettings = read_json(&access.layout.pull_settings())?.unwrap_or_default();
    let store = puller::open_store(&access.layout, access.highest_id).map_err(io::Error::other)?;
    store
        .collect(settings.store_limit)
        .map_err(io::Error::other)?;
    Ok(())
}

//! The provider's process: checks the site, finds its pods again, and serves the contract.

use std::{
    collections::BTreeMap,
    env, fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use farnode_pod_runner::{
    files, machine,
    provider::{self, SupervisedPods},
    state::{StateDir, refuse_foreign},
};
use farnode_provider_kit::Ledger;
use farnode_server::{Server, tls};
use rustix::fs::Mode;
use tokio::{sync::Notify, time::sleep};

use crate::{
    core::options::OptionPolicy,
    error::SlurmProviderError::{self, Setup},
    flags::{ContainerRuntime, SlurmProviderArgs},
    follower::SlurmSite,
    images::cache::ImageCache,
    launcher::SlurmLauncher,
    nodes::{self, NodePartitions},
    records::{STATE_VERSION, off_thread, read_follower},
    settings::JobSettings,
    slurm::{
        commands::{SlurmCommands, SlurmPrograms},
        rounds::Rounds,
        steps::JobSteps,
        submitter::Submitter,
    },
};

/// The least time between two readings of the partitions.
const PARTITIONS_INTERVAL: Duration = Duration::from_secs(600);

/// The kinds of file system that live in one machine's memory: tmpfs and ramfs. See statfs(2).
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// Serves until SIGTERM or SIGINT, which stop no job.
///
/// It fails at the start if a program is missing, or if a partition or the state directory cannot
/// be used.
pub async fn run(args: SlurmProviderArgs) -> Result<(), SlurmProviderError> {
    let unusable = |error| SlurmProviderError::State(args.state_dir.clone(), error);
    // Other people have accounts on a login node.
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    let programs = find_slurm()?;
    let mut settings = job_settings(&args, &programs)?;
    let pull_settings = args
        .pulls
        .settings()
        .map_err(|error| Setup(error.to_string()))?;

    let state = open_state(&args.state_dir).map_err(unusable)?;
    settings.hidden.push(state.path().to_owned());
    let address = provider::listen_address(&args.server, &state).map_err(|error| {
        Setup(format!(
            "cannot listen in the state directory: {error}, or pass --listen"
        ))
    })?;
    let server = Server::start(
        &args.server,
        "farnode-provider-slurm",
        address,
        tls::PROVIDER_CALLERS,
    )
    .await?;

    let commands = SlurmCommands::new(
        programs,
        args.slurm_timeout,
        settings.program.clone(),
        state.path(),
    );
    let commands = Arc::new(commands);
    let partitions = nodes::discover(&args, &commands, state.path())
        .await
        .map_err(Setup)?;
    check_no_pod_is_left_out(&state, &partitions).map_err(unusable)?;
    if let Err(error) = nodes::remember(&partitions, state.path()) {
        tracing::warn!(%error, "cannot record the partitions");
    }

    let rounds = Arc::new(Rounds::new(
        commands.clone(),
        args.poll_interval,
        state.path(),
    ));
    let open_cache = |apptainer| ImageCache::open(state.path(), apptainer, pull_settings);
    let images = settings
        .apptainer
        .clone()
        .map(open_cache)
        .transpose()
        .map_err(unusable)?;
    let node_names = partitions.keys().cloned().collect();
    let site = Arc::new(SlurmSite {
        state: state.path().to_owned(),
        disk_bytes: machine::disk_bytes(state.path()),
        settings: settings.into(),
        policy: OptionPolicy {
            defaults: args.job_default.clone(),
            grants: args.pods_may_set.clone(),
        },
        partitions: partitions.into(),
        pod_arrived: Notify::new(),
        submitter: Submitter::new(rounds.clone(), args.submit_interval),
        commands: commands.clone(),
        rounds,
        images: images.map(Arc::new),
    });

    let ledger = Ledger::default();
    offer_nodes(&args, &site, &ledger, None);
    let launcher = Arc::new(SlurmLauncher {
        site: site.clone(),
        steps: JobSteps::new(commands),
    });
    let backend =
        SupervisedPods::recover(state, node_names, launcher, &ledger).map_err(unusable)?;
    let server = farnode_provider_kit::mount(server, ledger.clone(), Arc::new(backend));
    let upkeep = async {
        let after_round = |outage: Option<&str>| offer_nodes(&args, &site, &ledger, outage);
        tokio::join!(site.rounds.run(after_round), refresh_partitions(&site));
    };
    Ok(server.run(upkeep).await?)
}

fn find_slurm() -> Result<SlurmPrograms, SlurmProviderError> {
    let find = |name: &str| {
        machine::locate_program(name.as_ref()).map_err(|why| {
            Setup(format!(
                "{why}; run the provider on a login node, with Slurm's commands on PATH"
            ))
        })
    };
    Ok(SlurmPrograms {
        sbatch: find("sbatch")?,
        scancel: find("scancel")?,
        sinfo: find("sinfo")?,
        squeue: find("squeue")?,
        srun: find("srun")?,
    })
}

fn job_settings(
    args: &SlurmProviderArgs,
    programs: &SlurmPrograms,
) -> Result<JobSettings, SlurmProviderError> {
    let mut apptainer = None;
    if args.runtime == ContainerRuntime::Apptainer {
        let found = machine::locate_program(&args.apptainer).map_err(|why| {
            Setup(format!(
                "{why}; load its module, name it with --apptainer, or pass --runtime none"
            ))
        })?;
        apptainer = Some(found);
    }

    let home: Option<PathBuf> = env::home_dir().and_then(|home| home.canonicalize().ok());
    for listed in &args.host_path {
        if home
            .as_ref()
            .is_some_and(|home| home.starts_with(&listed.real))
        {
            return Err(Setup(format!(
                "--host-path {} would show pods your home, with its keys; list a directory in it",
                listed.real.display()
            )));
        }
    }

    let mut tool_variables = BTreeMap::new();
    for name in ["PATH", "LD_LIBRARY_PATH"] {
        if let Ok(value) = env::var(name) {
            tool_variables.insert(name.to_owned(), value);
        }
    }
    Ok(JobSettings {
        program: env::current_exe()
            .map_err(|error| Setup(format!("cannot find the farnode program: {error}")))?,
        apptainer,
        squeue: programs.squeue.clone(),
        tool_variables,
        host_paths: args.host_path.clone(),
        hidden: Vec::new(),
        gpu_resource: args.capacity.gpu_resource.clone(),
        heartbeat: args.heartbeat,
        restart_backoff: args.restart_backoff,
    })
}

fn open_state(path: &Path) -> io::Result<StateDir> {
    files::private_dir(path)?;
    if IN_MEMORY.contains(&(rustix::fs::statfs(path)?.f_type as u32)) {
        return Err(io::Error::other(
            "it is in this machine's memory, where compute nodes cannot see it; choose a directory \
             on the shared file system",
        ));
    }
    // It is about to be closed to others, which must not happen to a directory such as a project's.
    refuse_foreign(path, |name| name != "version.new")?;
    let state = StateDir::open(path, STATE_VERSION)?;
    fs::set_permissions(state.path(), fs::Permissions::from_mode(0o700))?;
    Ok(state)
}

/// Fails if a pod that has not ended is on a node that would no longer be offered, and so would be
/// evicted for a mistake in the flags.
fn check_no_pod_is_left_out(state: &StateDir, partitions: &NodePartitions) -> io::Result<()> {
    for dir in state.pods()? {
        let (pod, _) = dir.read_pod()?;
        if !partitions.contains_key(&pod.node_name) && !read_follower(&dir)?.shown.stopped {
            return Err(io::Error::other(format!(
                "the pod {}/{} is on the node {}, which --node and --partition no longer name; \
                 name it until its pods are gone",
                pod.namespace, pod.name, pod.node_name
            )));
        }
    }
    Ok(())
}

fn offer_nodes(args: &SlurmProviderArgs, site: &SlurmSite, ledger: &Ledger, outage: Option<&str>) {
    let partitions = site.partitions.lock().clone();
    for (name, partition) in &partitions {
        ledger.offer(nodes::offer(args, name, partition, site.disk_bytes, outage));
    }
}

/// Reads the partitions again when pods arrive, for ever. An idle provider asks Slurm nothing.
async fn refresh_partitions(site: &SlurmSite) {
    loop {
        sleep(PARTITIONS_INTERVAL).await;
        site.pod_arrived.notified().await;
        let all = site.commands.partitions().await.unwrap_or_default();
        let mut partitions = site.partitions.lock().clone();
        for chosen in partitions.values_mut() {
            if let Some(newer) = all.iter().find(|newer| newer.name == chosen.name) {
                chosen.clone_from(newer);
            }
        }
        site.partitions.lock().clone_from(&partitions);
        let state = site.state.clone();
        let _ = off_thread(move || nodes::remember(&partitions, &state)).await;
    }
}

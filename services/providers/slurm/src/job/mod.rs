//! A pod's batch job: it claims the pod, and is then its supervisor.
//!
//! `orders` tells the supervisor of new orders and of the job's end, and `heartbeat` writes the
//! job's reports. `runtime` starts containers, under `apptainer` or bare, each with its
//! `variables`.

mod apptainer;
mod heartbeat;
mod orders;
mod runtime;
mod variables;

use std::{env, io, sync::Arc, time::Duration};

use farnode_pod_runner::{
    files,
    state::PodDir,
    supervisor::{RelayedOrder, supervise_remotely},
};
use farnode_proto::time::to_duration;
use tokio::{net::UnixListener, sync::mpsc, time::sleep};

use self::{
    heartbeat::Heartbeat,
    orders::JobSignals,
    runtime::{JobRuntime, JobScratch},
};
use crate::{
    core::{listing::JobId, plan::Claimant},
    records::{SETTINGS_FILE, read_json, take_claim},
    settings::JobSettings,
};

/// Slurm signals a job's processes one after another. A container can have ended of its signal
/// before the job gets its own, so the job waits this long before it says that there was none.
const SIGNAL_SPREAD: Duration = Duration::from_millis(250);

/// Runs the pod of a directory to its end, unless another has claimed it. For the site's
/// accounting, the process then exits as the pod's first failed container did.
pub async fn run(dir: PodDir) -> io::Result<()> {
    let signals = JobSignals::catch()?;
    let job: Option<JobId> = env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok());
    let job = job.ok_or_else(|| io::Error::other("this is not a Slurm job"))?;
    let settings: JobSettings = read_json(&dir.0.join(SETTINGS_FILE))?
        .ok_or_else(|| io::Error::other("the provider has left no settings"))?;
    if !take_claim(&dir, Claimant::Job(job))? {
        return Ok(());
    }

    let scratch = JobScratch::new()?;
    let runtime = JobRuntime::new(job, dir.clone(), settings, scratch)?;
    supervise(runtime, signals).await?;

    let containers = dir.read_status()?.unwrap_or_default().containers;
    let (pod, _) = dir.read_pod()?;
    let counts = |name: &str| {
        pod.all_containers()
            .any(|spec| spec.name == name && !spec.sidecar)
    };
    let ends = containers
        .iter()
        .filter(|container| counts(&container.name));
    let mut codes = ends.filter_map(|container| Some(container.terminated()?.exit_code));
    std::process::exit(codes.find(|code| *code != 0).unwrap_or(0))
}

async fn supervise(runtime: JobRuntime, signals: JobSignals) -> io::Result<()> {
    let dir = runtime.dir.clone();
    let settings = runtime.settings.clone();
    let job = runtime.job;
    // Deleting it can take long, so that comes after the last report.
    let _scratch = runtime.scratch.clone();
    let grace = to_duration(dir.read_pod()?.0.termination_grace_period);

    // A socket cannot be reached from another machine, so it lies on this one's own disk.
    let socket = runtime.scratch.on_disk.path.join("streams.sock");
    let streams = UnixListener::from_std(files::listen(&socket)?)?;
    let heartbeat = Heartbeat::start(&dir, socket, settings.heartbeat)?;

    let (orders, received) = mpsc::channel(4);
    let life = async {
        supervise_remotely(
            dir.clone(),
            Arc::new(runtime),
            streams,
            settings.restart_backoff,
            received,
        )
        .await?;
        sleep(SIGNAL_SPREAD).await;
        io::Result::Ok(())
    };
    let stop_when_interrupted = async {
        let (interruption, grace) = signals.interruption(job, &settings, grace).await;
        // A pod that is being deleted ends because of that.
        if !matches!(dir.read_stop(), Ok(Some(_))) {
            heartbeat.interrupted(interruption);
        }
        let _ = orders.send(RelayedOrder::Stop(grace)).await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        never = stop_when_interrupted => never,
        ended = life => ended?,
        never = orders::watch_orders(&dir, &orders) => never,
        never = heartbeat.run() => never,
    }
    heartbeat.finish().await;
    Ok(())
}

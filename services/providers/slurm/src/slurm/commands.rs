//! Slurm's programs, and what we ask of each.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use farnode_core::text::{clip, one_line};
use farnode_pod_runner::{files, state::PodDir};
use tokio::process::Command;

use crate::{
    core::{
        listing::{self, JobId, JobListing, SQUEUE_FORMAT},
        partition::{self, Partition, SINFO_FORMAT},
        request::JobRequest,
    },
    subprocess::output_of,
};

/// The batch script of every job. Its arguments are the farnode program and the pod's directory.
const SCRIPT: &str = include_str!("job.sh");

/// Variables with these prefixes would change what the programs do or print.
const OPTION_PREFIXES: [&str; 6] = [
    "SBATCH_", "SCANCEL_", "SINFO_", "SQUEUE_", "SRUN_", "SLURM_",
];

/// Those of them that only say how to reach the controller.
const KEPT_VARIABLES: [&str; 3] = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"];

/// The full paths of Slurm's programs.
pub struct SlurmPrograms {
    pub sbatch: PathBuf,
    pub scancel: PathBuf,
    pub sinfo: PathBuf,
    pub squeue: PathBuf,
    pub srun: PathBuf,
}

/// Runs Slurm's programs for the jobs of one state directory.
pub struct SlurmCommands {
    programs: SlurmPrograms,
    timeout: Duration,
    /// The farnode binary.
    pub farnode: PathBuf,
    script: PathBuf,
    /// A job's name is this and its pod's UID. It tells our jobs from those of another provider of
    /// the same account.
    name_prefix: String,
}

/// One of Slurm's programs, which takes its options from its arguments alone.
pub fn slurm_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        let is_option = OPTION_PREFIXES
            .iter()
            .any(|prefix| text.starts_with(prefix));
        if is_option && !KEPT_VARIABLES.contains(&&*text) {
            command.env_remove(&name);
        }
    }
    command
        .env("SLURM_TIME_FORMAT", "%s")
        .stdin(Stdio::null())
        .current_dir("/");
    command
}

impl SlurmCommands {
    pub fn new(programs: SlurmPrograms, timeout: Duration, farnode: PathBuf, state: &Path) -> Self {
        let digest = farnode_core::digest(state.as_os_str().as_encoded_bytes());
        Self {
            programs,
            timeout,
            farnode,
            script: state.join("job.sh"),
            name_prefix: format!("farnode-{}-", clip(&digest, 8)),
        }
    }

    /// Writes the batch script, unless it is there. A site may purge old files.
    pub fn write_script(&self) -> io::Result<()> {
        if fs::read(&self.script).is_ok_and(|script| script == SCRIPT.as_bytes()) {
            return Ok(());
        }
        files::replace(&self.script, SCRIPT.as_bytes())
    }

    /// Every partition, hidden ones too.
    pub async fn partitions(&self) -> Result<Vec<Partition>, String> {
        let mut sinfo = slurm_command(&self.programs.sinfo);
        sinfo
            .args(["--noheader", "--all", "--exact"])
            .arg(format!("--format={SINFO_FORMAT}"));
        Ok(partition::parse(&output_of(sinfo, self.timeout).await?))
    }

    /// Our jobs. With `--json`, `squeue` would list none and succeed while the controller is down.
    pub async fn jobs(&self) -> Result<JobListing, String> {
        let mut squeue = slurm_command(&self.programs.squeue);
        squeue
            .args(["--me", "--noheader", "--all", "--states=all"])
            .arg(format!("--format={SQUEUE_FORMAT}"));
        Ok(listing::parse(
            &output_of(squeue, self.timeout).await?,
            &self.name_prefix,
        ))
    }

    /// Submits a pod's job. After an error, there may be one all the same.
    pub async fn submit(
        &self,
        uid: &str,
        dir: &PodDir,
        request: &JobRequest,
    ) -> Result<JobId, String> {
        let mut sbatch = slurm_command(&self.programs.sbatch);
        sbatch
            .args(["--parsable", "--no-requeue", "--nodes=1", "--ntasks=1"])
            // Like `NONE`, but a newer Slurm then runs no login scripts for an environment.
            .arg("--export=NIL")
            // The script opens its own log, so that it starts even if it cannot see the directory.
            .args(["--chdir=/", "--output=/dev/null"])
            .arg(format!("--job-name={}{uid}", self.name_prefix))
            .args(request.arguments())
            .args([&self.script, &self.farnode, &dir.0]);
        let output = output_of(sbatch, self.timeout).await?;
        // It is `ID` or `ID;CLUSTER`, and a site's wrapper may print more.
        let id = output
            .lines()
            .rev()
            .find_map(|line| line.split(';').next()?.trim().parse().ok());
        id.ok_or_else(|| one_line(&format!("sbatch printed no job ID: {output}")))
    }

    pub async fn cancel(&self, jobs: &[JobId]) -> Result<(), String> {
        let mut scancel = slurm_command(&self.programs.scancel);
        scancel.args(jobs.iter().map(ToString::to_string));
        output_of(scancel, self.timeout).await?;
        Ok(())
    }

    /// An `srun` that runs its further arguments in a job, beside what runs there.
    pub fn step_in(&self, job: JobId) -> Command {
        let mut srun = slurm_command(&self.programs.srun);
        srun.arg(format!("--jobid={job}"))
            .args(["--overlap", "--nodes=1", "--ntasks=1", "--mpi=none"])
            .args(["--export=NIL", "--chdir=/", "--job-name=farnode-stream"])
            // Otherwise output is held back until its line ends.
            .arg("--unbuffered");
        srun
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }
}

//! Slurm's side of a test: its jobs and its controller, reached past the wrappers.

use std::{collections::HashMap, fs, path::PathBuf};

use super::*;

/// A job as `squeue` lists it.
#[derive(Debug)]
pub struct ListedJob {
    pub id: String,
    /// Such as `PENDING`.
    pub state: String,
}

impl ListedJob {
    pub fn has_ended(&self) -> bool {
        !["PENDING", "RUNNING", "SUSPENDED", "COMPLETING"].contains(&self.state.as_str())
    }
}

impl SlurmRig {
    /// Runs a script as the account, on the login node.
    pub async fn login_shell(&self, script: &str) -> Output {
        let mut shell = self.site.as_account("sh");
        shell.args(["-ec", script]);
        run(&mut shell.into()).await
    }

    /// Runs one of Slurm's commands, which must succeed, and returns what it printed.
    pub async fn slurm(&self, line: &str) -> String {
        self.login_shell(&format!("slurm {line}")).await.ok()
    }

    /// Every job that was ever submitted for the pod with that UID.
    pub async fn jobs_of(&self, uid: &str) -> Vec<ListedJob> {
        let listing = self
            .slurm("squeue --noheader --states=all --format='%i %T %j'")
            .await;
        let parse = |line: &str| {
            let mut fields = line.split(' ').map(str::to_owned);
            ListedJob {
                id: fields.next().unwrap(),
                state: fields.next().unwrap(),
            }
        };
        let own = listing.lines().filter(|line| line.ends_with(uid));
        own.map(parse).collect()
    }

    /// Waits until the pod has a job in that state, and returns the job's ID.
    pub async fn job_in(&self, uid: &str, state: &str) -> String {
        eventually(async || {
            let jobs = self.jobs_of(uid).await;
            match jobs.iter().find(|job| job.state == state) {
                Some(job) => Ok(job.id.clone()),
                None => Err(format!("no job of {uid} is {state}: {jobs:?}")),
            }
        })
        .await
    }

    /// Waits until no job of the pod can run any more, and returns them all.
    pub async fn ended_jobs_of(&self, uid: &str) -> Vec<ListedJob> {
        eventually(async || match self.jobs_of(uid).await {
            jobs if jobs.iter().all(ListedJob::has_ended) => Ok(jobs),
            jobs => Err(format!("the jobs of {uid} are {jobs:?}")),
        })
        .await
    }

    /// The fields that `scontrol` shows of a job.
    pub async fn job_fields(&self, id: &str) -> HashMap<String, String> {
        let shown = self.slurm(&format!("scontrol show job {id}")).await;
        let field = |word: &str| {
            let (name, value) = word.split_once('=')?;
            Some((name.to_owned(), value.to_owned()))
        };
        shown.split_whitespace().filter_map(field).collect()
    }

    /// Fills the machine of the partition `gpu` with a job that is no pod's, and returns its ID.
    pub async fn occupy_gpu_machine(&self, partition: &str) -> String {
        let options = format!("--partition={partition} --cpus-per-task=8 --output=/dev/null");
        let line = format!("sbatch --parsable {options} --wrap 'exec sleep 3600'");
        let id = self.slurm(&line).await.trim().to_owned();
        until("the machine to be taken", async || {
            self.job_fields(&id).await["JobState"] == "RUNNING"
        })
        .await;
        id
    }

    /// What jobs have left in the `/tmp` of a partition's machine.
    pub async fn left_on_compute_node(&self, partition: &str) -> String {
        // The site's own directory is below this one.
        let cluster = self.cluster.dir.display();
        let find = format!("find /tmp -mindepth 1 -maxdepth 1 ! -path {cluster}");
        self.slurm(&format!("srun --partition={partition} {find}"))
            .await
    }

    /// Sends slurmctld a signal: `STOP` freezes it, and `CONT` thaws it.
    pub async fn signal_controller(&self, signal: &str) {
        let script = format!("kill -{signal} $(cat ../run/slurmctld.pid)");
        self.login_shell(&script).await.ok();
    }

    /// A `slurm.conf` under which commands soon give up on a frozen controller.
    pub fn impatient_settings(&self) -> PathBuf {
        let etc = self.site.dir.join("etc");
        let settings = fs::read_to_string(etc.join("slurm.conf")).unwrap();
        let path = etc.join("impatient.conf");
        fs::write(&path, settings + "MessageTimeout=2\n").unwrap();
        path
    }

    /// Returns once the provider has begun and finished that many further rounds.
    pub async fn rounds(&self, count: usize) {
        let before = self.site.calls("squeue").len();
        until("the provider's rounds", async || {
            self.site.calls("squeue").len() > before + count
        })
        .await;
    }

    /// How often the provider has run `sbatch` for the pod with that UID.
    pub fn submissions_of(&self, uid: &str) -> usize {
        let calls = self.site.calls("sbatch");
        let own = calls.iter().filter(|call| call.arguments.contains(uid));
        own.count()
    }

    /// The process of the pod's job that is its supervisor.
    pub fn supervisor(&self, uid: &str) -> i32 {
        let dir = self.state.join("pods").join(uid);
        let found = processes_with(&format!("slurm-helper job {}", dir.display()));
        assert_eq!(found.len(), 1, "the supervisors of {uid} are {found:?}");
        found[0]
    }
}

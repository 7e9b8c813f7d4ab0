//! What the provider and a job write for each other, beside the files that
//! `farnode_pod_runner::state` describes. This is the format `slurm-1`.
//!
//! ```text
//! job.sh               the batch script of every job
//! partitions.json      the chosen partitions, as sinfo last described them
//! sweep                empty; present while a job with no pod to run may be in the queue
//! images/              see `images::cache`
//! pods/UID/
//!   follower.pb        a FollowerRecord: the job's ID, and the status shown   (by the provider)
//!   settings.json      JobSettings                                            (by the provider)
//!   images.json        PodImageFiles                                          (by the provider)
//!   claim              a symbolic link to `provider`, or to `JOB-RANDOM`      (by the first)
//!   report.pb          a JobReport, anew at each heartbeat                    (by the job)
//!   claim.spare, report.spare   room for those two on a full disk
//! ```

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::Path,
    time::Duration,
};

use farnode_core::error::if_present;
use farnode_pod::PrepareError;
use farnode_pod_runner::{files, state::PodDir};
use farnode_proto::provider::{ContainerStats, PodStatus, ProbeCount};
use prost::Message;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    core::{
        listing::JobId,
        plan::{Claimant, Interruption, Submission},
    },
    image_file::ImageFile,
};

/// The format of the state directory.
pub const STATE_VERSION: &str = "slurm-1";

/// How often each side reads what the other writes. No notification crosses between machines.
pub const READ_INTERVAL: Duration = Duration::from_secs(1);

pub const FOLLOWER_FILE: &str = "follower.pb";
pub const SETTINGS_FILE: &str = "settings.json";
pub const IMAGES_FILE: &str = "images.json";
pub const REPORT_FILE: &str = "report.pb";
const CLAIM_FILE: &str = "claim";
const SPARE_CLAIM_FILE: &str = "claim.spare";
const PROVIDERS_CLAIM: &str = "provider";

/// What the provider remembers of a pod.
#[derive(Clone, PartialEq, Message)]
pub struct FollowerRecord {
    /// `sbatch` may have been run.
    #[prost(bool, tag = "1")]
    pub was_submitted: bool,
    /// The pod's job, or 0 if none is known.
    #[prost(uint64, tag = "2")]
    pub job: JobId,
    /// The last of the supervisor's events that `shown` has taken in.
    #[prost(uint64, tag = "3")]
    pub supervisor_sequence: u64,
    /// The status that was last reported.
    #[prost(message, required, tag = "4")]
    pub shown: PodStatus,
    /// The job has been seen to start.
    #[prost(bool, tag = "5")]
    pub has_started: bool,
    /// The Event about the job's present condition, so that it is added once.
    #[prost(string, tag = "6")]
    pub warning: String,
    /// The last round has found the job suspended.
    #[prost(bool, tag = "7")]
    pub is_suspended: bool,
}

impl FollowerRecord {
    pub fn submission(&self) -> Submission {
        match self.job {
            0 if self.was_submitted => Submission::Unclear,
            0 => Submission::NotTried,
            id => Submission::Accepted(id),
        }
    }
}

/// What a job says of itself.
#[derive(Clone, PartialEq, Message)]
pub struct JobReport {
    /// Rises with each report.
    #[prost(uint64, tag = "1")]
    pub beat: u64,
    /// The time between reports.
    #[prost(uint64, tag = "2")]
    pub beat_millis: u64,
    /// Where the supervisor serves its streams, on the compute node.
    #[prost(string, tag = "3")]
    pub socket: String,
    #[prost(enumeration = "Interruption", tag = "4")]
    pub interruption: i32,
    /// Nothing of the pod runs, and its status is final.
    #[prost(bool, tag = "5")]
    pub is_done: bool,
    #[prost(message, repeated, tag = "6")]
    pub containers: Vec<ContainerStats>,
    #[prost(message, repeated, tag = "7")]
    pub probes: Vec<ProbeCount>,
}

/// What has become of one container's image.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ImageOutcome {
    /// As the pod names it.
    pub image: String,
    pub file: Result<ImageFile, PrepareError>,
}

/// A pod's images, by the names of its containers.
pub type PodImageFiles = BTreeMap<String, ImageOutcome>;

/// Has an NFS client forget what it has cached of a directory's entries, which opening it does.
pub fn refresh(dir: &Path) -> io::Result<()> {
    File::open(dir)?;
    Ok(())
}

/// Makes the link with which the provider can take the claim, also once the quota is used up.
pub fn prepare_claim(dir: &PodDir) -> io::Result<()> {
    let path = dir.0.join(SPARE_CLAIM_FILE);
    if path.is_symlink() {
        return Ok(());
    }
    symlink(PROVIDERS_CLAIM, path)
}

/// Takes a pod's claim, and says whether the caller has it.
///
/// Making a link is atomic on network file systems. Its error cannot be trusted there,
/// since a request that is sent again finds its own link. So the link is read back.
pub fn take_claim(dir: &PodDir, claimant: Claimant) -> io::Result<bool> {
    let path = dir.0.join(CLAIM_FILE);
    let (target, made) = match claimant {
        Claimant::Provider => (
            PROVIDERS_CLAIM.to_owned(),
            fs::hard_link(dir.0.join(SPARE_CLAIM_FILE), &path),
        ),
        Claimant::Job(id) => {
            // A job that is started again keeps its ID, and must lose.
            let target = format!("{id}-{:x}", fastrand::u64(..));
            let made = symlink(&target, &path);
            (target, made)
        }
    };
    let holder = fs::read_link(&path).map_err(|error| made.err().unwrap_or(error))?;
    File::open(&dir.0)?.sync_all()?;
    Ok(holder == Path::new(&target))
}

/// Who has a pod's claim, if anybody does.
pub fn read_claim(dir: &PodDir) -> io::Result<Option<Claimant>> {
    let Some(target) = if_present(fs::read_link(dir.0.join(CLAIM_FILE)))? else {
        return Ok(None);
    };
    let job = target
        .to_string_lossy()
        .split_once('-')
        .and_then(|(id, _)| id.parse().ok());
    Ok(Some(job.map_or(Claimant::Provider, Claimant::Job)))
}

/// What the provider remembers of a pod, which at first is nothing.
pub fn read_follower(dir: &PodDir) -> io::Result<FollowerRecord> {
    Ok(read_message(&dir.0.join(FOLLOWER_FILE))?.unwrap_or_default())
}

/// The last report of a pod's job, which is empty until there is one.
pub fn read_report(dir: &PodDir) -> io::Result<JobReport> {
    Ok(read_message(&dir.0.join(REPORT_FILE))?.unwrap_or_default())
}

/// A record in protobuf, or `None` if there is none.
fn read_message<M: Message + Default>(path: &Path) -> io::Result<Option<M>> {
    let bytes = if_present(fs::read(path))?;
    bytes
        .map(|bytes| M::decode(&*bytes).map_err(|_| damaged(path)))
        .transpose()
}

/// A record in JSON, or `None` if there is none.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let bytes = if_present(fs::read(path))?;
    bytes
        .map(|bytes| serde_json::from_slice(&bytes).map_err(|_| damaged(path)))
        .transpose()
}

pub fn write_json(path: &Path, record: &impl Serialize) -> io::Result<()> {
    files::replace(path, &serde_json::to_vec(record)?)
}

fn damaged(path: &Path) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("{} is damaged", path.display()),
    )
}

/// Does file work off the async threads, since a shared file system can hang.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_many_who_race_for_a_claim_one_gets_it_even_if_they_share_an_id() {
        let root = tempfile::tempdir().unwrap();
        let dir = PodDir(root.path().to_owned());
        assert_eq!(read_claim(&dir).unwrap(), None);
        let winners = std::thread::scope(|scope| {
            let racers =
                [(); 8].map(|()| scope.spawn(|| take_claim(&dir, Claimant::Job(7)).unwrap()));
            racers.map(|racer| racer.join().unwrap())
        });
        assert_eq!(winners.iter().filter(|won| **won).count(), 1);
        prepare_claim(&dir).unwrap();
        assert!(!take_claim(&dir, Claimant::Provider).unwrap());
        assert_eq!(read_claim(&dir).unwrap(), Some(Claimant::Job(7)));

        fs::remove_file(dir.0.join(CLAIM_FILE)).unwrap();
        assert!(take_claim(&dir, Claimant::Provider).unwrap());
        assert!(!take_claim(&dir, Claimant::Job(7)).unwrap());
        assert_eq!(read_claim(&dir).unwrap(), Some(Claimant::Provider));
    }

    /// These bytes are what `slurm-1` writes. Every later release must open them.
    #[test]
    fn records_of_the_first_format_open() {
        let record =
            FollowerRecord::decode(&b"\x08\x01\x10\x07\x18\x02\x22\x02\x40\x01\x28\x01"[..])
                .unwrap();
        assert_eq!(record.submission(), Submission::Accepted(7));
        assert!(record.shown.stopped && record.has_started && record.supervisor_sequence == 2);

        let report = JobReport::decode(&b"\x08\x03\x10\x64\x1a\x02/s\x20\x02\x28\x01"[..]).unwrap();
        assert_eq!([report.beat, report.beat_millis], [3, 100]);
        assert_eq!(report.interruption(), Interruption::Terminated);
        assert!(report.is_done && report.socket == "/s");

        let images = r#"{"c": {"image": "a", "file": {"Ok":
            {"path": "/a.sif", "reference": "r", "config": {"Cmd": ["sh"]}}}}}"#;
        let images: PodImageFiles = serde_json::from_str(images).unwrap();
        assert_eq!(
            images["c"].file.clone().unwrap().config.unwrap().cmd,
            ["sh"]
        );
    }
}

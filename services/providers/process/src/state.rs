//! The state directory, format version 1.
//!
//! ```text
//! version                  "1"
//! lock                     held by the running provider
//! tmp/                     pods being created or deleted; emptied at start
//! pods/UID/
//!   pod.pb                 an ApplyPodRequest: the newest revision        (written by the provider)
//!   stop                   when to kill, as an RFC 3339 time, if stopping (written by the provider)
//!   status.pb              a PodStatus: containers, `stopped`, events     (written by the supervisor)
//!   supervisor.sock        open for as long as the supervisor lives
//!   streams.sock           exec and attach
//!   supervisor.log
//!   logs/CONTAINER/RUN.log
//!   volumes/VOLUME/
//!   work/CONTAINER/        the container's home and default working directory
//!   runs/CONTAINER/        what only the current run uses
//! ```

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use farnode_proto::provider::{ApplyPodRequest, Pod, PodStatus, Revision};
use farnode_server::Address;
use jiff::Timestamp;
use prost::Message;

const VERSION: &str = "1";

pub struct StateDir {
    root: PathBuf,
    _lock: File,
}

impl StateDir {
    /// Opens or creates a state directory, and keeps other providers out of it.
    pub fn open(root: &Path) -> io::Result<Self> {
        private_dir(root)?;
        let root = root.canonicalize()?;
        if !check_version(&root)? {
            if ["pods", "tmp"].iter().any(|name| root.join(name).exists()) {
                return Err(io::Error::other(
                    "it holds somebody else's files; choose an empty directory",
                ));
            }
            replace(&root.join("version"), format!("{VERSION}\n").as_bytes())?;
        }
        let lock = File::create(root.join("lock"))?;
        lock.try_lock()
            .map_err(|_| io::Error::other("another provider is using it"))?;
        remove_tree(&root.join("tmp"))?;
        ["tmp", "pods"]
            .iter()
            .try_for_each(|name| private_dir(&root.join(name)))?;
        Ok(Self { root, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Records a new pod, whole or not at all.
    pub fn create(&self, pod: &Pod, revision: &Revision) -> io::Result<PodDir> {
        let (draft, home) = (
            PodDir(self.root.join("tmp").join(&pod.uid)),
            self.root.join("pods"),
        );
        private_dir(&draft.0)?;
        draft.write_pod(pod, revision)?;
        fs::rename(&draft.0, home.join(&pod.uid))?;
        File::open(&home)?.sync_all()?;
        Ok(PodDir(home.join(&pod.uid)))
    }

    /// Deletes a pod, whole or not at all.
    pub fn delete(&self, pod: &PodDir) -> io::Result<()> {
        let doomed = self
            .root
            .join("tmp")
            .join(pod.0.file_name().unwrap_or_default());
        optional(fs::rename(&pod.0, &doomed))?;
        remove_tree(&doomed)
    }
}

/// The pods of a state directory.
pub fn pod_dirs(root: &Path) -> io::Result<Vec<PodDir>> {
    if !check_version(root)? {
        return Err(io::Error::other("it is not a state directory"));
    }
    let entries = optional(fs::read_dir(root.join("pods")))?
        .into_iter()
        .flatten();
    let paths = entries
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    Ok(paths
        .into_iter()
        .filter(|path| path.is_dir())
        .map(PodDir)
        .collect())
}

/// Whether the directory has a version. One that this release does not know is an error.
fn check_version(root: &Path) -> io::Result<bool> {
    match optional(fs::read_to_string(root.join("version")))?
        .as_deref()
        .map(str::trim)
    {
        None => Ok(false),
        Some(VERSION) => Ok(true),
        Some(other) => Err(io::Error::other(format!(
            "its format is version {other:?}, and this farnode knows {VERSION}"
        ))),
    }
}

#[derive(Clone, Debug)]
pub struct PodDir(pub PathBuf);

impl PodDir {
    pub fn write_pod(&self, pod: &Pod, revision: &Revision) -> io::Result<()> {
        let record = ApplyPodRequest {
            pod: Some(pod.clone()),
            revision: Some(revision.clone()),
            fencing_token: 0,
        };
        replace(&self.0.join("pod.pb"), &record.encode_to_vec())
    }

    pub fn read_pod(&self) -> io::Result<(Pod, Revision)> {
        let record: Option<ApplyPodRequest> = self.decode("pod.pb")?;
        record
            .and_then(|record| record.pod.zip(record.revision))
            .ok_or_else(|| self.damaged("pod.pb"))
    }

    /// False only if the pod's record is certainly gone.
    pub fn exists(&self) -> bool {
        fs::exists(self.0.join("pod.pb")).unwrap_or(true)
    }

    pub fn write_status(&self, status: &PodStatus) -> io::Result<()> {
        replace(&self.0.join("status.pb"), &status.encode_to_vec())
    }

    pub fn read_status(&self) -> io::Result<Option<PodStatus>> {
        self.decode("status.pb")
    }

    /// Orders the kill for this time, unless it is already due sooner.
    pub fn write_stop(&self, kill_at: Timestamp) -> io::Result<()> {
        let earliest = self
            .read_stop()?
            .map_or(kill_at, |ordered| ordered.min(kill_at));
        replace(&self.0.join("stop"), earliest.to_string().as_bytes())
    }

    pub fn read_stop(&self) -> io::Result<Option<Timestamp>> {
        let text = optional(fs::read_to_string(self.0.join("stop")))?;
        text.map(|text| text.parse().map_err(|_| self.damaged("stop")))
            .transpose()
    }

    pub fn logs(&self, container: &str) -> PathBuf {
        self.0.join("logs").join(container)
    }

    pub fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    /// Calls `open` with a path to one of the pod's sockets that is short enough for a socket's address.
    pub fn with_socket<T>(
        &self,
        name: &str,
        open: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        if Address::unix(self.0.join(name)).is_ok() {
            return open(&self.0.join(name));
        }
        let dir = File::open(&self.0)?;
        open(
            &Path::new("/proc/self/fd")
                .join(dir.as_raw_fd().to_string())
                .join(name),
        )
    }

    fn decode<M: Message + Default>(&self, name: &str) -> io::Result<Option<M>> {
        let bytes = optional(fs::read(self.0.join(name)))?;
        bytes
            .map(|bytes| M::decode(&*bytes).map_err(|_| self.damaged(name)))
            .transpose()
    }

    fn damaged(&self, name: &str) -> io::Error {
        let problem = format!(
            "{} is missing or damaged; delete its directory to give that pod up",
            self.0.join(name).display()
        );
        io::Error::new(ErrorKind::InvalidData, problem)
    }
}

pub fn private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// `None` in place of the error for a file that does not exist.
pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Replaces a private file, atomically and durably.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)?;
    file.write_all(bytes)?;
    file.sync_data()?;
    fs::rename(&draft, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Deletes a tree, even if a pod has left read-only directories in it. Links are not followed.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    if optional(fs::remove_dir_all(path)).is_ok() {
        return Ok(());
    }
    let mut dirs = vec![path.to_owned()];
    while let Some(dir) = dirs.pop() {
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o700))?;
        let entries = fs::read_dir(&dir)?.flatten();
        dirs.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
    }
    fs::remove_dir_all(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(root: &Path) -> String {
        StateDir::open(root).err().unwrap().to_string()
    }

    #[test]
    fn a_directory_that_is_not_ours_to_use_is_left_alone() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("foreign/tmp/precious")).unwrap();
        assert!(refusal(&root.path().join("foreign")).contains("somebody else's files"));
        assert!(root.path().join("foreign/tmp/precious").exists());

        let ours = root.path().join("ours");
        let _open = StateDir::open(&ours).unwrap();
        assert!(refusal(&ours).contains("another provider"));
        fs::write(ours.join("version"), "2\n").unwrap();
        assert!(refusal(&ours).contains("version \"2\""));
    }

    /// These bytes are what version 1 writes. Every later release must open them.
    #[test]
    fn a_directory_of_version_1_opens() {
        let root = tempfile::tempdir().unwrap();
        let pod = root.path().join("pods/u");
        fs::create_dir_all(&pod).unwrap();
        fs::write(root.path().join("version"), "1\n").unwrap();
        fs::write(
            pod.join("pod.pb"),
            b"\x0a\x0e\x0a\x01u\x3a\x09\x0a\x01c\x1a\x04true\x12\x02\x08\x05",
        )
        .unwrap();
        fs::write(
            pod.join("status.pb"),
            b"\x32\x07\x0a\x01c\x22\x02\x08\x07\x40\x01",
        )
        .unwrap();
        fs::write(pod.join("stop"), "2026-01-02T03:04:05Z").unwrap();

        let [dir] = &pod_dirs(StateDir::open(root.path()).unwrap().path()).unwrap()[..] else {
            panic!()
        };
        let ((pod, revision), status) =
            (dir.read_pod().unwrap(), dir.read_status().unwrap().unwrap());
        assert_eq!(
            (&*pod.uid, &*pod.containers[0].command[0], revision.number),
            ("u", "true", 5)
        );
        assert_eq!(
            (
                status.containers[0].terminated().unwrap().exit_code,
                status.stopped
            ),
            (7, true)
        );
        dir.write_stop(Timestamp::MAX).unwrap();
        assert_eq!(
            dir.read_stop().unwrap().unwrap().to_string(),
            "2026-01-02T03:04:05Z"
        );
    }
}

//! The SIF files that pods share.
//!
//! ```text
//! images/KEY.sif       an image's files. Its time of change is that of its last use.
//! images/HASH.json     a DownloadedImage. HASH is the digest of the image's name in full.
//! tmp/RANDOM/          a download and its build
//! ```
//!
//! A network file system may have neither locks nor the marks that overlayfs needs, and copes badly
//! with many small files. So the container provider's store is not used.

use std::{
    collections::{HashMap, HashSet},
    env,
    error::Error,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, Weak},
    time::{Duration, SystemTime},
};

use farnode_images::{DownloadedImage, ImageName, Keyring, PullSettings};
use farnode_pod_runner::{files, state};
use parking_lot::Mutex;
use tokio::{
    process::Command,
    sync::{self, Semaphore},
    time::Instant,
};

use super::downloader::{DownloadRequest, sif_file};
use crate::{
    image_file::ImageFile,
    records::{IMAGES_FILE, PodImageFiles, off_thread, read_json, write_json},
    scratch::ScratchDir,
    subprocess::output_of,
};

/// The login node is shared, and a build takes all the cores that it finds.
const BUILDS_AT_ONCE: usize = 2;
const DOWNLOADS_AT_ONCE: usize = 8;

const BUILD_TIMEOUT: Duration = Duration::from_secs(3 * 3600);

/// A file that was used this recently may not be in its pod's records yet.
const RECENT_USE: Duration = Duration::from_secs(60);

/// Why a pull failed. Only its text is used.
type PullError = Box<dyn Error + Send + Sync>;

/// Locked while a name is pulled. It holds when the last pull that succeeded began.
type NameLock = sync::Mutex<Option<Instant>>;

/// The images of one state directory.
pub struct ImageCache {
    state: PathBuf,
    apptainer: PathBuf,
    settings: PullSettings,
    names: Mutex<HashMap<String, Weak<NameLock>>>,
    downloads: Semaphore,
    builds: Semaphore,
}

impl ImageCache {
    pub fn open(state: &Path, apptainer: PathBuf, settings: PullSettings) -> io::Result<Self> {
        let cache = Self {
            state: state.to_owned(),
            apptainer,
            settings,
            names: Mutex::default(),
            downloads: Semaphore::new(DOWNLOADS_AT_ONCE),
            builds: Semaphore::new(BUILDS_AT_ONCE),
        };
        files::private_dir(&cache.directory())?;
        Ok(cache)
    }

    fn directory(&self) -> PathBuf {
        self.state.join("images")
    }

    fn name_file(&self, name: &ImageName) -> PathBuf {
        let hash = farnode_core::digest(name.to_string());
        self.directory().join(format!("{hash}.json"))
    }

    /// What the name last stood for. A damaged record only costs a pull.
    async fn last_download(&self, name: &ImageName) -> Option<DownloadedImage> {
        let path = self.name_file(name);
        off_thread(move || read_json(&path)).await.ok()?
    }

    /// The image, unless it is absent, or is private and these credentials have not fetched it.
    pub async fn find(&self, name: &ImageName, docker_configs: &[String]) -> Option<ImageFile> {
        let keyring = Keyring::parse(docker_configs.iter().map(String::as_str));
        let image = self
            .last_download(name)
            .await
            .filter(|image| image.admits(&keyring))?;
        self.hand_out(image).await.ok()
    }

    /// Marks the image as used. Fails if its file is gone.
    async fn hand_out(&self, image: DownloadedImage) -> io::Result<ImageFile> {
        let path = sif_file(&self.directory(), &image.key);
        off_thread(move || {
            File::open(&path)?.set_modified(SystemTime::now())?;
            Ok(ImageFile {
                path,
                reference: image.reference,
                config: Some(image.config),
            })
        })
        .await
    }

    /// Asks the registry for the name, and builds its image unless that is here. Pods that want one
    /// name at the same time share a pull, as far as their credentials let them.
    pub async fn pull(
        &self,
        name: &ImageName,
        docker_configs: &[String],
    ) -> Result<ImageFile, PullError> {
        let wanted_at = Instant::now();
        let lock = self.lock_of(name);
        let mut last_pull = lock.lock().await;
        if last_pull.is_some_and(|began| began >= wanted_at)
            && let Some(file) = self.find(name, docker_configs).await
        {
            return Ok(file);
        }

        let began = Instant::now();
        let scratch = self.state.join("tmp");
        let scratch = off_thread(move || tempfile::tempdir_in(scratch)).await?;
        let request = DownloadRequest {
            image: name.to_string(),
            docker_configs: docker_configs.to_vec(),
            settings: self.settings.clone(),
            earlier: self.last_download(name).await,
            cache: self.directory(),
            layout: scratch.path().join("layout"),
        };
        let image = {
            let _permit = self.downloads.acquire().await?;
            request.send().await?
        };
        self.build(scratch.path(), sif_file(&self.directory(), &image.key))
            .await?;

        let path = self.name_file(name);
        let record = image.clone();
        off_thread(move || write_json(&path, &record)).await?;
        *last_pull = Some(began);
        Ok(self.hand_out(image).await?)
    }

    fn lock_of(&self, name: &ImageName) -> Arc<NameLock> {
        let mut names = self.names.lock();
        names.retain(|_, lock| lock.strong_count() > 0);
        let lock = names
            .get(&name.to_string())
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        names.insert(name.to_string(), Arc::downgrade(&lock));
        lock
    }

    /// Builds the layout in `scratch` into the file, unless that exists, and then collects garbage.
    async fn build(&self, scratch: &Path, file: PathBuf) -> Result<(), PullError> {
        if tokio::fs::try_exists(&file).await? {
            return Ok(());
        }
        let _permit = self.builds.acquire().await?;
        // It unpacks the image there, and would leave that behind if it were killed.
        let unpacked = env::var_os("APPTAINER_TMPDIR").map_or_else(env::temp_dir, PathBuf::from);
        let unpacked = off_thread(move || ScratchDir::new(&unpacked)).await?;
        let mut apptainer = Command::new(&self.apptainer);
        // With relative paths, a colon in the state directory's name cannot pass for a tag.
        apptainer
            .args([
                "--quiet",
                "build",
                "--disable-cache",
                "image.sif",
                "oci:layout",
            ])
            .env("APPTAINER_TMPDIR", &unpacked.path)
            .current_dir(scratch)
            .stdin(Stdio::null());
        output_of(apptainer, BUILD_TIMEOUT)
            .await
            .map_err(|why| format!("Apptainer cannot build it: {why}"))?;

        let built = scratch.join("image.sif");
        let state = self.state.clone();
        let limit = self.settings.store_limit;
        off_thread(move || {
            drop(unpacked);
            File::open(&built)?.sync_all()?;
            fs::rename(built, file)?;
            if let Err(error) = collect(&state, limit) {
                tracing::warn!(%error, "cannot collect unused images");
            }
            Ok(())
        })
        .await?;
        Ok(())
    }
}

/// Deletes the files that no pod needs, the least recently used first, until all are within the
/// limit.
fn collect(state: &Path, limit: u64) -> io::Result<()> {
    let mut files = Vec::new();
    for entry in fs::read_dir(state.join("images"))? {
        let path = entry?.path();
        if path.extension().is_some_and(|kind| kind == "sif") {
            let metadata = path.metadata()?;
            files.push((metadata.modified()?, metadata.len(), path));
        }
    }
    let mut total: u64 = files.iter().map(|(_, size, _)| size).sum();
    if total <= limit {
        return Ok(());
    }

    let mut needed = HashSet::new();
    for pod in state::pods_in(state)?.iter().filter(|pod| pod.may_run()) {
        let images: PodImageFiles = read_json(&pod.0.join(IMAGES_FILE))?.unwrap_or_default();
        needed.extend(
            images
                .into_values()
                .filter_map(|image| Some(image.file.ok()?.path)),
        );
    }
    files.sort();
    for (last_use, size, path) in files {
        let is_recent = last_use.elapsed().unwrap_or_default() < RECENT_USE;
        if total > limit && !is_recent && !needed.contains(&path) {
            fs::remove_file(&path)?;
            total -= size;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::ImageOutcome;

    #[test]
    fn collection_takes_the_oldest_files_that_no_pod_needs_and_stops_at_the_limit() {
        let state = tempfile::tempdir().unwrap();
        let pod = state.path().join("pods/u");
        fs::create_dir_all(&pod).unwrap();
        fs::create_dir(state.path().join("images")).unwrap();
        let path = |name| sif_file(&state.path().join("images"), name);
        let names = ["needed", "oldest", "older", "recent"];
        for (name, hours) in names.into_iter().zip([9, 3, 2, 0]) {
            fs::write(path(name), [0; 10]).unwrap();
            let last_use = SystemTime::now() - Duration::from_secs(hours * 3600);
            File::open(path(name))
                .unwrap()
                .set_modified(last_use)
                .unwrap();
        }
        let file = ImageFile {
            path: path("needed"),
            reference: String::new(),
            config: None,
        };
        let outcome = ImageOutcome {
            image: "a".into(),
            file: Ok(file),
        };
        write_json(
            &pod.join(IMAGES_FILE),
            &PodImageFiles::from([("c".into(), outcome)]),
        )
        .unwrap();
        fs::write(pod.join("pod.pb"), "").unwrap();

        collect(state.path(), 30).unwrap();
        assert_eq!(
            names.map(|name| path(name).exists()),
            [true, false, true, true]
        );
        collect(state.path(), 0).unwrap();
        assert_eq!(
            names.map(|name| path(name).exists()),
            [true, false, false, true]
        );
    }
}

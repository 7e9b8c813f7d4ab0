//! Keeps a pod's images fetched, and on record for its job.

use std::{future::pending, io, path::PathBuf, time::Duration};

use farnode_pod_runner::state::PodDir;
use farnode_proto::provider::Pod;
use tokio::time::Instant;

use super::{recorder::PodRecorder, site::SlurmSite};
use crate::{
    images::of_pod::{ImageUpdate, PodImages, is_ready},
    records::{IMAGES_FILE, PodImageFiles, off_thread, read_json, write_json},
};

/// The images of one pod. It has none if its runtime needs none.
pub struct ImageKeeper {
    fetcher: Option<PodImages>,
    pub files: PodImageFiles,
    /// What the job can read of them, at `path`.
    saved: PodImageFiles,
    path: PathBuf,
    /// How often the files are looked for, since a site may purge them.
    check_interval: Duration,
    last_check: Instant,
}

impl ImageKeeper {
    pub async fn load(site: &SlurmSite, dir: &PodDir) -> io::Result<Self> {
        let path = dir.0.join(IMAGES_FILE);
        let record = path.clone();
        let files: PodImageFiles = off_thread(move || read_json(&record))
            .await?
            .unwrap_or_default();
        let cache = site.images.clone();
        Ok(Self {
            fetcher: cache.map(|cache| PodImages::new(cache, site.settings.clone())),
            saved: files.clone(),
            files,
            path,
            check_interval: site.rounds.interval * 3,
            last_check: Instant::now(),
        })
    }

    /// Begins to fetch what a revision lacks.
    pub fn want(&mut self, pod: &Pod) {
        if let Some(fetcher) = &mut self.fetcher {
            fetcher.want(pod, &self.files);
        }
    }

    /// Whether the pod has all that it needs to start.
    pub fn has_all(&self, pod: &Pod) -> bool {
        let mut containers = pod.all_containers();
        self.fetcher.is_none()
            || containers.all(|spec| is_ready(&self.files, &spec.name, &spec.image))
    }

    /// Safe to cancel.
    pub async fn next_update(&mut self) -> Option<ImageUpdate> {
        match &mut self.fetcher {
            Some(fetcher) => fetcher.next().await,
            None => pending().await,
        }
    }

    pub fn apply(&mut self, update: ImageUpdate, recorder: &mut PodRecorder) {
        match update {
            ImageUpdate::Event(reason, message) => recorder.add_event(false, reason, message),
            ImageUpdate::Waiting(container, wait) => {
                recorder.show_image_wait(&container, Some(wait))
            }
            ImageUpdate::Outcome(container, outcome) => {
                if outcome.file.is_ok() {
                    recorder.show_image_wait(&container, None);
                }
                self.files.insert(container, *outcome);
            }
        }
    }

    /// Fetches again what has been deleted, and saves the record. After a failure, as on a full
    /// disk, call it again.
    pub async fn maintain(&mut self, pod: &Pod) -> io::Result<()> {
        if self.last_check.elapsed() >= self.check_interval {
            self.last_check = Instant::now();
            let mut present = self.files.clone();
            let drop_missing = move || {
                present.retain(|_, outcome| match &outcome.file {
                    Ok(file) => file.path.try_exists().unwrap_or(true),
                    Err(_) => true,
                });
                Ok(present)
            };
            let present = off_thread(drop_missing).await?;
            if present != self.files {
                self.files = present;
                self.want(pod);
            }
        }
        if self.saved != self.files {
            let path = self.path.clone();
            let files = self.files.clone();
            off_thread(move || write_json(&path, &files)).await?;
            self.saved.clone_from(&self.files);
        }
        Ok(())
    }
}

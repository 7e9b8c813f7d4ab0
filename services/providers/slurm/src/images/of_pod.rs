//! Gets one pod's images by their pull policies, with a kubelet's Events and back-off.

use std::{collections::HashMap, sync::Arc, time::Duration};

use farnode_core::duration;
use farnode_images::ImageName;
use farnode_pod::{
    PrepareError, Wait,
    manifest::{HostPath, PodSpec, PullPolicy},
};
use farnode_proto::provider::Pod;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

use super::cache::ImageCache;
use crate::{
    image_file::ImageFile,
    records::{ImageOutcome, PodImageFiles, off_thread},
    settings::{JobSettings, is_file_image},
};

/// What has happened to one container's image.
pub enum ImageUpdate {
    /// An Event of the type Normal, with its reason.
    Event(&'static str, String),
    /// An attempt has ended, for the container of this name.
    Outcome(String, Box<ImageOutcome>),
    /// That container sits out a failure.
    Waiting(String, Wait),
}

/// What a container wants. A change to it starts the attempts anew.
#[derive(Clone, PartialEq)]
struct WantedImage {
    container: String,
    image: String,
    policy: Option<PullPolicy>,
    docker_configs: Vec<String>,
}

/// The tasks that get a pod's images. Dropping this ends them.
pub struct PodImages {
    cache: Arc<ImageCache>,
    settings: Arc<JobSettings>,
    /// By the container's name.
    tasks: HashMap<String, (WantedImage, AbortOnDropHandle<()>)>,
    sender: mpsc::Sender<ImageUpdate>,
    updates: mpsc::Receiver<ImageUpdate>,
}

/// Whether the container of this name has this image.
pub fn is_ready(files: &PodImageFiles, container: &str, image: &str) -> bool {
    files
        .get(container)
        .is_some_and(|outcome| outcome.image == image && outcome.file.is_ok())
}

impl PodImages {
    pub fn new(cache: Arc<ImageCache>, settings: Arc<JobSettings>) -> Self {
        let (sender, updates) = mpsc::channel(4);
        Self {
            cache,
            settings,
            tasks: HashMap::new(),
            sender,
            updates,
        }
    }

    /// Begins to get those images of a revision that are not among the files.
    pub fn want(&mut self, pod: &Pod, files: &PodImageFiles) {
        let manifest = PodSpec::of(pod).unwrap_or_default();
        let secrets = pod.image_pull_secrets.iter();
        let docker_configs: Vec<String> = secrets
            .map(|secret| secret.docker_config_json.clone())
            .collect();
        for spec in pod.containers_with_ephemeral() {
            if is_ready(files, &spec.name, &spec.image) {
                self.tasks.remove(&spec.name);
                continue;
            }
            let wanted = WantedImage {
                container: spec.name.clone(),
                image: spec.image.clone(),
                policy: manifest
                    .container(&spec.name)
                    .and_then(|own| own.image_pull_policy),
                docker_configs: docker_configs.clone(),
            };
            if self
                .tasks
                .get(&spec.name)
                .is_some_and(|(earlier, task)| *earlier == wanted && !task.is_finished())
            {
                continue;
            }
            let attempts = ImageAttempts {
                wanted: wanted.clone(),
                cache: self.cache.clone(),
                settings: self.settings.clone(),
                sender: self.sender.clone(),
            };
            let task = AbortOnDropHandle::new(tokio::spawn(attempts.run()));
            self.tasks.insert(spec.name.clone(), (wanted, task));
        }
    }

    /// The next update. Safe to cancel.
    pub async fn next(&mut self) -> Option<ImageUpdate> {
        self.updates.recv().await
    }
}

/// The attempts to get one container's image.
struct ImageAttempts {
    wanted: WantedImage,
    cache: Arc<ImageCache>,
    settings: Arc<JobSettings>,
    sender: mpsc::Sender<ImageUpdate>,
}

impl ImageAttempts {
    async fn run(self) {
        let container = &self.wanted.container;
        for failures in 1.. {
            let file = self.attempt().await;
            let outcome = ImageOutcome {
                image: self.wanted.image.clone(),
                file: file.clone(),
            };
            self.tell(ImageUpdate::Outcome(container.clone(), outcome.into()))
                .await;
            let Err(error) = file else {
                return;
            };
            let now = Instant::now().into_std();
            for wait in error.waits(failures, self.settings.restart_backoff, now) {
                let until = wait.until.into();
                self.tell(ImageUpdate::Waiting(container.clone(), wait))
                    .await;
                sleep_until(until).await;
            }
        }
    }

    async fn tell(&self, update: ImageUpdate) {
        let _ = self.sender.send(update).await;
    }

    async fn attempt(&self) -> Result<ImageFile, PrepareError> {
        let image = &self.wanted.image;
        let failed = |cause: String| PrepareError::Pull {
            image: image.clone(),
            cause,
        };
        if is_file_image(image) {
            return self
                .own_file()
                .await
                .map_err(|error| failed(format!("expected a SIF file: {error}")));
        }
        let name = image
            .parse::<ImageName>()
            .map_err(|error| PrepareError::InvalidImageName {
                image: image.clone(),
                cause: error.to_string(),
            })?;

        let docker_configs = &self.wanted.docker_configs;
        let policy = self
            .wanted
            .policy
            .unwrap_or_else(|| PullPolicy::default_for(&name.to_string()));
        if policy != PullPolicy::Always
            && let Some(present) = self.cache.find(&name, docker_configs).await
        {
            let message = format!("Container image {image:?} already present on machine");
            self.tell(ImageUpdate::Event("Pulled", message)).await;
            return Ok(present);
        }
        if policy == PullPolicy::Never {
            return Err(PrepareError::NeverPull {
                image: image.clone(),
            });
        }

        self.tell(ImageUpdate::Event(
            "Pulling",
            format!("Pulling image {image:?}"),
        ))
        .await;
        let began = Instant::now();
        let pulled = self.cache.pull(&name, docker_configs).await;
        let pulled = pulled.map_err(|error| failed(error.to_string()))?;
        let took = duration::show(Duration::from_millis(began.elapsed().as_millis() as u64));
        let message = format!("Successfully pulled image {image:?} in {took}");
        self.tell(ImageUpdate::Event("Pulled", message)).await;
        Ok(pulled)
    }

    /// A SIF file that the pod names by its path.
    async fn own_file(&self) -> std::io::Result<ImageFile> {
        let settings = self.settings.clone();
        let file = HostPath {
            path: self.wanted.image.clone(),
            r#type: "File".to_owned(),
        };
        off_thread(move || {
            Ok(ImageFile {
                path: settings.attach(&file)?.path,
                reference: String::new(),
                config: None,
            })
        })
        .await
    }
}

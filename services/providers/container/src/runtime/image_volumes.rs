//! Volumes that are the files of an image.

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::File,
};

use farnode_images::Image;
use farnode_pod::PrepareError;
use farnode_pod_runner::{
    mounts::{AttachedVolume, AttachedVolumes},
    runtime::Events,
};
use farnode_proto::provider::{Container, Pod};
use tokio::sync::Mutex;

use super::{bundle::Bundle, context::RuncPodContext, image, pod_sandbox::PodSandbox};

/// Those that a container has needed, by name. Each is pulled once, so that all of the pod's
/// containers see the same files.
#[derive(Default)]
pub struct ImageVolumes(Mutex<HashMap<String, MountedImage>>);

struct MountedImage {
    bundle: Bundle,
    /// It keeps the image from being collected.
    _lease: Image,
}

impl ImageVolumes {
    /// Opens those that the container mounts, and pulls any that is new.
    pub async fn open(
        &self,
        context: &RuncPodContext,
        sandbox: &PodSandbox,
        pod: &Pod,
        spec: &Container,
        events: &dyn Events,
    ) -> Result<AttachedVolumes, PrepareError> {
        let mut attached = AttachedVolumes::new();
        for volume in &context.spec.volumes {
            let name = &volume.name;
            // A mount's volume is known to have a name that is safe in a path.
            let is_mounted = spec.mounts.iter().any(|mount| mount.volume == *name);
            if !is_mounted {
                continue;
            }
            let Some(source) = &volume.image else {
                continue;
            };
            let unusable = |error| PrepareError::Mount(format!("the volume {name}: {error}"));

            let mut mounted = self.0.lock().await;
            let path = match mounted.entry(name.clone()) {
                Entry::Occupied(known) => known.get().bundle.root(),
                Entry::Vacant(new) => {
                    let policy = source.pull_policy;
                    let image =
                        image::obtain(context, pod, &source.reference, policy, events).await?;
                    let dir = sandbox.dir.join(format!("_image-{name}"));
                    let image = MountedImage {
                        bundle: Bundle::create(dir, &image.layers).map_err(unusable)?,
                        _lease: image,
                    };
                    new.insert(image).bundle.root()
                }
            };
            let opened = AttachedVolume {
                handle: File::open(&path).map_err(unusable)?,
                path,
                read_only: true,
            };
            attached.insert(name.clone(), opened);
        }
        Ok(attached)
    }
}

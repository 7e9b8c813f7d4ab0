//! What can be checked on the login node, so that no job is charged for a pod that cannot start.

use std::{io, sync::Arc};

use farnode_pod::{PrepareError, manifest::PodSpec};
use farnode_proto::provider::Pod;

use crate::{
    records::{PodImageFiles, off_thread},
    settings::JobSettings,
};

/// Why one of the pod's containers could not be prepared, if there is a reason.
pub async fn find_problem(
    pod: &Pod,
    images: &PodImageFiles,
    settings: &Arc<JobSettings>,
) -> io::Result<Option<PrepareError>> {
    let pod = pod.clone();
    let images = images.clone();
    let settings = settings.clone();
    let check = move || {
        let manifest = PodSpec::of(&pod).unwrap_or_default();
        for spec in pod.all_containers() {
            if let Some(Ok(image)) = images.get(&spec.name).map(|outcome| &outcome.file) {
                image.check_command(&pod, spec)?;
            }
            settings.attach_volumes(&manifest, spec)?;
        }
        Ok(())
    };
    off_thread(move || Ok(check().err())).await
}

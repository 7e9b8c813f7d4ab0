//! Gets an image by its pull policy, with a kubelet's Events.

use std::{error::Error, time::Duration};

use farnode_core::{Backoff, duration, text::byte_size};
use farnode_images::{Image, ImageId, ImageName, ImageStore, Keyring};
use farnode_pod::{PrepareError, manifest::PullPolicy};
use farnode_pod_runner::runtime::Events;
use farnode_proto::provider::Pod;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::unix::pipe,
    time::{Instant, sleep_until},
};

use super::{context::RuncPodContext, reaper::Child};
use crate::{
    puller::{PullerReport, PullerRequest, open_store},
    subprocess::helper_command,
};

/// Why a pull failed. Only its text is used.
type PullFailure = Box<dyn Error + Send + Sync>;

/// An image, with a lease on it. It comes from the store or from its registry, as the pull policy
/// says.
pub async fn obtain(
    context: &RuncPodContext,
    pod: &Pod,
    image: &str,
    stated_policy: Option<PullPolicy>,
    events: &dyn Events,
) -> Result<Image, PrepareError> {
    let name = image
        .parse::<ImageName>()
        .map_err(|error| PrepareError::InvalidImageName {
            image: image.to_owned(),
            cause: error.to_string(),
        })?;
    let failed = |error: &dyn Error| PrepareError::Pull {
        image: image.to_owned(),
        cause: error.to_string(),
    };
    let store = open_store(&context.settings.layout, context.settings.highest_id)
        .map_err(|error| failed(&error))?;

    let policy = stated_policy.unwrap_or_else(|| PullPolicy::default_for(&name.to_string()));
    if policy != PullPolicy::Always {
        let keyring = Keyring::parse(docker_configs(pod));
        let found = store
            .find(&name, &keyring)
            .map_err(|error| failed(&error))?;
        if let Some(present) = found {
            let message = format!("Container image {image:?} already present on machine");
            events.record(false, "Pulled", &message);
            return Ok(present);
        }
    }
    if policy == PullPolicy::Never {
        return Err(PrepareError::NeverPull {
            image: image.to_owned(),
        });
    }

    events.record(false, "Pulling", &format!("Pulling image {image:?}"));
    events.publish().await;
    let began = Instant::now();
    let pulled = pull(context, &store, pod, image, &name, events)
        .await
        .map_err(|error| failed(&*error))?;

    let took = duration::show(Duration::from_millis(began.elapsed().as_millis() as u64));
    let size = byte_size(pulled.size);
    let message = format!("Successfully pulled image {image:?} in {took}. Image size: {size}");
    events.record(false, "Pulled", &message);
    Ok(pulled)
}

fn docker_configs(pod: &Pod) -> impl Iterator<Item = &str> {
    pod.image_pull_secrets
        .iter()
        .map(|secret| secret.docker_config_json.as_str())
}

/// Has a puller fetch the image. Dropping the future kills the puller.
async fn pull(
    context: &RuncPodContext,
    store: &ImageStore,
    pod: &Pod,
    image: &str,
    name: &ImageName,
    events: &dyn Events,
) -> Result<Image, PullFailure> {
    let (mut input, their_input) = pipe::pipe()?;
    let (their_output, output) = pipe::pipe()?;
    let mut command = helper_command("pull");
    command.envs(context.settings.trust_variables.clone());
    command
        .stdin(their_input.into_blocking_fd()?)
        .stdout(their_output.into_blocking_fd()?);
    let puller = context.reaper.spawn(command)?.guard();

    let request = PullerRequest {
        layout: context.settings.layout.clone(),
        highest_id: context.settings.highest_id,
        image: image.to_owned(),
        docker_configs: docker_configs(pod).map(str::to_owned).collect(),
    };
    let line = format!("{}\n", serde_json::to_string(&request)?);
    input.write_all(line.as_bytes()).await?;

    let first_event = context.settings.pull_progress_interval;
    let id = follow_pull(&puller.child, output, image, first_event, events).await?;
    // The puller holds its lease until it is dropped, so the image cannot go before we hold ours.
    Ok(store.lease(&id, name)?.ok_or("it was removed at once")?)
}

/// Reads a puller's reports until the last. Meanwhile it publishes Events of progress, the first
/// after `first_event`, and then ever more rarely.
async fn follow_pull(
    puller: &Child,
    output: pipe::Receiver,
    image: &str,
    first_event: Duration,
    events: &dyn Events,
) -> Result<ImageId, PullFailure> {
    let pace = Backoff {
        first: first_event,
        longest: first_event * 6,
    };
    let mut announced = 0;
    let mut next_due = Instant::now() + first_event;
    let mut progress = "waiting for the registry".to_owned();
    let mut reports = BufReader::new(output).lines();
    loop {
        let line = tokio::select! {
            line = reports.next_line() => line?,
            () = sleep_until(next_due) => {
                events.record(false, "Pulling", &format!("Pulling image {image:?}: {progress}"));
                events.publish().await;
                announced += 1;
                next_due = Instant::now() + pace.after(announced + 1);
                continue;
            }
        };
        let Some(line) = line else {
            let code = puller.wait().await;
            return Err(format!("the process that pulled it ended with code {code}").into());
        };
        match serde_json::from_str(&line)? {
            PullerReport::Progress { done, total } => {
                let percent = done.saturating_mul(100) / total.max(1);
                progress = format!("{percent}% of {}", byte_size(total));
            }
            PullerReport::Pulled(id) => return Ok(id),
            PullerReport::Failed(cause) => return Err(cause.into()),
        }
    }
}

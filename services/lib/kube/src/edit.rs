//! Changes a live object: reads it, writes only the difference, and starts over on a conflict.

use std::fmt::Debug;

use farnode_core::Backoff;
use kube::{Api, Resource, api::PatchParams};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep};

use crate::{answers, api_error::ApiError, patch};

const CONFLICT_BACKOFF: Backoff = Backoff::from_millis(5, 200);

/// How [`edit_live`] writes.
#[derive(Clone, Copy, Debug)]
pub struct LiveEditOptions {
    /// Until then, a conflict leads to another attempt. The first attempt is made in any case.
    pub retry_until: Instant,
    /// The API server checks the write, but does not store it.
    pub dry_run: bool,
}

/// The result of [`edit_live`].
#[derive(Debug)]
pub struct EditedObject<K> {
    /// The object as the API server last returned it.
    pub object: K,
    /// Whether anything was written, or in a dry run would have been.
    pub changed: bool,
}

/// Applies `change` to the live object of this name. If that changes nothing, nothing is written.
///
/// The write lands only on the version that `change` saw, so it never undoes somebody else's. After
/// a conflict the object is read again, so `change` may be called several times.
///
/// Fails with 404 if the object does not exist, with 409 if conflicts last past
/// [`LiveEditOptions::retry_until`], and at once with any other error.
pub async fn edit_live<K>(
    api: &Api<K>,
    name: &str,
    options: LiveEditOptions,
    mut change: impl FnMut(&mut K),
) -> Result<EditedObject<K>, ApiError>
where
    K: Resource + Clone + Debug + Serialize + DeserializeOwned,
{
    let params = PatchParams {
        dry_run: options.dry_run,
        ..Default::default()
    };
    let mut conflicts = 0;
    loop {
        let live = answers::get(api, name).await?;
        let mut wanted = live.clone();
        change(&mut wanted);
        let Some(patch) = patch::between(live.meta(), &live, &wanted) else {
            return Ok(EditedObject {
                object: live,
                changed: false,
            });
        };

        match answers::patch(api, name, &params, &patch).await {
            Ok(object) => {
                return Ok(EditedObject {
                    object,
                    changed: true,
                });
            }
            Err(error) if error.is(409) && Instant::now() < options.retry_until => {
                conflicts += 1;
                sleep(CONFLICT_BACKOFF.jittered(conflicts)).await;
            }
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, time::Duration};

    use k8s_openapi::api::core::v1::Node;
    use kube::{Client, client::Body};
    use serde_json::json;

    use super::*;

    /// An API server with one Node, whose first writes fail with a conflict.
    fn api_with_conflicts(mut conflicts: u32) -> Api<Node> {
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let is_write = request.method() == http::Method::PATCH;
            let mut response = http::Response::builder();
            let mut body = json!({"metadata": {"name": "n"}, "spec": {"unschedulable": is_write}});
            if is_write && conflicts > 0 {
                conflicts -= 1;
                response = response.status(409);
                body = json!({"kind": "Status", "status": "Failure", "code": 409});
            }
            let response = response.body(Body::from(body.to_string().into_bytes()));
            std::future::ready(Ok::<_, Infallible>(response.unwrap()))
        });
        Api::all(Client::new(service, "default"))
    }

    fn for_a_second() -> LiveEditOptions {
        LiveEditOptions {
            retry_until: Instant::now() + Duration::from_secs(1),
            dry_run: false,
        }
    }

    fn cordon(node: &mut Node) {
        node.spec.get_or_insert_default().unschedulable = Some(true);
    }

    #[tokio::test(start_paused = true)]
    async fn each_conflict_has_the_change_applied_to_a_fresh_read() {
        let mut reads = 0;
        let change = |node: &mut Node| {
            reads += 1;
            cordon(node);
        };
        let api = api_with_conflicts(2);
        let edited = edit_live(&api, "n", for_a_second(), change).await.unwrap();
        assert!(edited.changed);
        assert_eq!(edited.object.spec.unwrap().unschedulable, Some(true));
        assert_eq!(reads, 3);
    }

    #[tokio::test(start_paused = true)]
    async fn endless_conflicts_fail_a_change_but_not_an_edit_that_changes_nothing() {
        let api = api_with_conflicts(u32::MAX);
        let error = edit_live(&api, "n", for_a_second(), cordon)
            .await
            .unwrap_err();
        assert!(error.is(409), "{error}");

        let edited = edit_live(&api, "n", for_a_second(), |_| {}).await.unwrap();
        assert!(!edited.changed);
    }
}

//! Requests whose answers hold objects that tenants may edit.
//!
//! kube's `Api` fails a whole list for one object that our types cannot hold, and then logs the
//! list. These read each object by itself, with [`decode`].

use farnode_rules::decode::decode;
use futures::AsyncReadExt;
use kube::{
    Api, Client, Resource,
    api::{GetParams, ListParams, ObjectMeta, Patch, PatchParams},
    core::Request,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use crate::api_error::ApiError;

/// One page of a list, with its objects still as JSON.
#[derive(Deserialize)]
pub(crate) struct ListPage<'a> {
    pub metadata: ResumePoint,
    #[serde(borrow)]
    pub items: Option<Vec<&'a RawValue>>,
}

/// The part of a list's or an object's metadata that says where to go on from.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ResumePoint {
    pub resource_version: String,
    pub r#continue: String,
}

#[derive(Deserialize)]
struct OnlyMetadata<M> {
    metadata: M,
}

/// Sends a request, and returns the body of a successful answer. Bytes that are not UTF-8 are
/// replaced, since the API server passes on whatever is in `managedFields`.
pub async fn text(client: &Client, request: http::Request<Vec<u8>>) -> Result<String, ApiError> {
    let mut stream = std::pin::pin!(client.request_stream(request).await?);
    let mut body = Vec::new();
    let read = stream.read_to_end(&mut body).await;
    read.map_err(|error| ApiError::other(&error))?;
    Ok(lossy_text(body))
}

/// The bytes as text. They are copied only if some have to be replaced.
pub(crate) fn lossy_text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

/// The object of this name. It fails with 404 if there is none.
pub async fn get<K: Resource + Clone + DeserializeOwned>(
    api: &Api<K>,
    name: &str,
) -> Result<K, ApiError> {
    let request = requests(api).get(name, &GetParams::default())?;
    Ok(decode(&text(&client(api), request).await?)?)
}

/// The object of this name, if there is one.
pub async fn get_opt<K: Resource + Clone + DeserializeOwned>(
    api: &Api<K>,
    name: &str,
) -> Result<Option<K>, ApiError> {
    match get(api, name).await {
        Ok(object) => Ok(Some(object)),
        Err(error) if error.is(404) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Patches the object, and returns it as it then is.
pub async fn patch<K: Resource + Clone + DeserializeOwned>(
    api: &Api<K>,
    name: &str,
    params: &PatchParams,
    patch: &Patch<Value>,
) -> Result<K, ApiError> {
    let request = requests(api).patch(name, params, patch)?;
    Ok(decode(&text(&client(api), request).await?)?)
}

/// Every object that matches. A limit in `params` is the size of a page.
///
/// An object with a field of the wrong type is logged, and comes with only its metadata. Leaving it
/// out would let a node pass for empty.
pub async fn list<K: Resource + Clone + DeserializeOwned>(
    api: &Api<K>,
    params: &ListParams,
) -> Result<Vec<K>, ApiError> {
    all_pages(api, params, Request::list).await
}

/// Like [`list`], but fetches only the metadata.
pub async fn list_metadata<K: Resource + Clone>(
    api: &Api<K>,
    params: &ListParams,
) -> Result<Vec<ObjectMeta>, ApiError> {
    let objects: Vec<OnlyMetadata<ObjectMeta>> =
        all_pages(api, params, Request::list_metadata).await?;
    Ok(objects.into_iter().map(|object| object.metadata).collect())
}

type PageRequest =
    fn(&Request, &ListParams) -> Result<http::Request<Vec<u8>>, kube::core::request::Error>;

async fn all_pages<K: Resource + Clone, T: DeserializeOwned>(
    api: &Api<K>,
    params: &ListParams,
    page_request: PageRequest,
) -> Result<Vec<T>, ApiError> {
    let mut params = params.clone();
    let mut objects = Vec::new();
    loop {
        let body = text(&client(api), page_request(&requests(api), &params)?).await?;
        let page: ListPage = serde_json::from_str(&body)?;
        for item in page.items.unwrap_or_default() {
            objects.push(decode_or_keep_metadata(item.get(), api.resource_url())?);
        }
        if page.metadata.r#continue.is_empty() {
            return Ok(objects);
        }
        params.continue_token = Some(page.metadata.r#continue);
    }
}

fn decode_or_keep_metadata<T: DeserializeOwned>(json: &str, path: &str) -> Result<T, ApiError> {
    let error = match decode(json) {
        Ok(object) => return Ok(object),
        Err(error) => ApiError::from(error),
    };
    tracing::error!(path, %error, "can read only the metadata of an object");
    let object: OnlyMetadata<&RawValue> = serde_json::from_str(json)?;
    Ok(decode(&format!("{{\"metadata\":{}}}", object.metadata))?)
}

fn requests<K: Resource + Clone>(api: &Api<K>) -> Request {
    Request::new(api.resource_url())
}

fn client<K: Resource + Clone>(api: &Api<K>) -> Client {
    api.clone().into_client()
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use k8s_openapi::api::core::v1::Pod;
    use kube::{ResourceExt, client::Body};

    use super::*;

    const FIRST_PAGE: &[u8] = b"{\"metadata\": {\"continue\": \"more\"}, \"items\": [
        {\"metadata\": {\"name\": \"late\", \"managedFields\": [
            {\"time\": \"9999-12-31T23:59:59Z\", \"fieldsV1\": {\"f:\xff\": {}}}
        ]}, \"spec\": {}},
        {\"metadata\": {\"name\": \"mistyped\"}, \"spec\": {\"priority\": 1e30}}
    ]}";
    const LAST_PAGE: &[u8] =
        br#"{"metadata": {}, "items": [{"metadata": {"name": "plain"}, "spec": {}}]}"#;

    #[tokio::test]
    async fn no_object_fails_the_list_that_it_is_in() {
        let server = tower::service_fn(|request: http::Request<Body>| {
            let is_last = request.uri().query().unwrap().contains("continue=more");
            let page = if is_last { LAST_PAGE } else { FIRST_PAGE };
            let response = http::Response::new(Body::from(page.to_vec()));
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let api = Api::<Pod>::all(Client::new(server, "default"));
        let params = ListParams::default().limit(2);

        let pods = list(&api, &params).await.unwrap();
        let names: Vec<_> = pods.iter().map(Pod::name_any).collect();
        assert_eq!(names, ["late", "mistyped", "plain"]);
        let has_spec: Vec<_> = pods.iter().map(|pod| pod.spec.is_some()).collect();
        assert_eq!(has_spec, [true, false, true]);
        assert_eq!(list_metadata(&api, &params).await.unwrap().len(), 3);
    }
}

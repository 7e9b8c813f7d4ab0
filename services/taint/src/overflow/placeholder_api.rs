//! Lists, creates and deletes placeholders. They are all in one namespace of ours, so they use up
//! no tenant's quota, and no tenant's selector matches them.

use farnode_core::keys;
use farnode_kube::{ApiError, answers};
use k8s_openapi::api::{
    core::v1::{Pod, PodSpec},
    scheduling::v1::PriorityClass,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
    core::Request,
};
use serde_json::Value;

use super::placeholder::{placeholder, priority_class};

pub struct PlaceholderApi<'a> {
    pub client: &'a Client,
    pub namespace: &'a str,
    /// Their PriorityClass.
    pub class: &'a str,
    pub account: &'a str,
}

impl PlaceholderApi<'_> {
    pub async fn list(&self) -> Result<Vec<Pod>, ApiError> {
        let params = ListParams::default().labels(keys::PLACEHOLDER);
        answers::list(&self.pods(), &params).await
    }

    /// Creates a ReplicaSet's placeholder. If the PriorityClass is missing, it creates that
    /// instead, and leaves the placeholder to the next call.
    pub async fn create(
        &self,
        spec: &PodSpec,
        namespace: &str,
        replica_set: &str,
    ) -> Result<(), ApiError> {
        let pod = placeholder(spec, namespace, replica_set, self.class, self.account);
        match self.post(&self.pods(), &pod).await {
            Err(error) if error.message.contains("no PriorityClass") => {
                let classes = Api::<PriorityClass>::all(self.client.clone());
                self.post(&classes, &priority_class(self.class)).await
            }
            other => other,
        }
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), self.namespace)
    }

    /// An object that exists already is no error.
    async fn post<K: Resource>(&self, api: &Api<K>, object: &Value) -> Result<(), ApiError> {
        let requests = Request::new(api.resource_url());
        let request = requests.create(&PostParams::default(), object.to_string().into())?;
        match answers::text(self.client, request).await {
            Err(error) if !error.is(409) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn delete(&self, placeholder: &Pod) -> Result<(), ApiError> {
        let requests = Request::new(self.pods().resource_url());
        let params = DeleteParams::default().grace_period(0);
        let request = requests.delete(&placeholder.name_any(), &params)?;
        match answers::text(self.client, request).await {
            Err(error) if !error.is(404) => Err(error),
            _ => Ok(()),
        }
    }
}

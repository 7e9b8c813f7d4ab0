//! The patch that brings a remote pod up to a newer revision.

use serde_json::{Value, json};

use crate::translate::{
    json::{items, text},
    record::OriginRecord,
};

/// The strategic merge patch from the copy that `earlier` describes to the new `manifest`. It holds
/// labels, annotations and the images that changed at home, and so leaves alone what the remote's
/// own controllers have added or rewritten.
pub fn update_patch(manifest: &Value, earlier: &OriginRecord) -> Value {
    let earlier = earlier.pod.clone().unwrap_or_default();
    let metadata = &manifest["metadata"];
    let mut patch = json!({"metadata": {
        "labels": with_removals(&metadata["labels"], &earlier.labels),
        "annotations": with_removals(&metadata["annotations"], &earlier.annotations),
    }});

    let has_new_image = |container: &&Value| {
        let earlier_image = earlier.images.get(text(&container["name"]));
        earlier_image.is_some_and(|image| container["image"] != **image)
    };
    for list in ["initContainers", "containers"] {
        let changed: Vec<_> = items(&manifest["spec"][list])
            .filter(has_new_image)
            .map(|container| json!({"name": container["name"], "image": container["image"]}))
            .collect();
        if !changed.is_empty() {
            patch["spec"][list] = changed.into();
        }
    }
    patch
}

/// The map, with a null for each earlier key that it lacks. In a patch, that removes the key.
fn with_removals(map: &Value, earlier_keys: &[String]) -> Value {
    let mut map = map.clone();
    for key in earlier_keys {
        if map.get(key).is_none() {
            map[key] = Value::Null;
        }
    }
    map
}

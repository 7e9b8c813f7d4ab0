//! Which images a layout or an archive holds, and under which names.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::source::ImportSource;
use crate::error::ImageError;
use crate::json::{null_as_default, parse_json};
use crate::limits::MAX_MANIFEST_BYTES;
use crate::manifest::{Descriptor, Document};
use crate::name::ImageName;

/// An image, and the names that it is to have.
pub(super) struct CatalogImage {
    pub names: Vec<ImageName>,
    pub content: CatalogContent,
}

/// How the layout or archive describes an image.
pub(super) enum CatalogContent {
    /// Entries of `index.json`: one, or one for each platform.
    Layout(Vec<Descriptor>),
    /// An entry of `manifest.json`.
    Saved(SavedImage),
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct SavedImage {
    pub config: PathBuf,
    #[serde(default, deserialize_with = "null_as_default")]
    pub layers: Vec<PathBuf>,
    #[serde(default, deserialize_with = "null_as_default")]
    repo_tags: Vec<String>,
}

/// Entries of `index.json` that together are one image: they have one name, and each is for
/// another platform.
struct PlatformGroup {
    name: Option<ImageName>,
    entries: Vec<Descriptor>,
}

/// The images to import: all that have names, or the one that is to have the given name.
pub(super) fn select(
    source: &ImportSource,
    name: Option<&ImageName>,
) -> Result<Vec<CatalogImage>, ImageError> {
    let mut items = list(source)?;
    let Some(name) = name else {
        items.retain(|item| !item.names.is_empty());
        if items.is_empty() {
            return Err(ImageError::new(
                "its image has no name; give one with --name",
            ));
        }
        return Ok(items);
    };

    if items.len() > 1 {
        items.retain(|item| item.names.contains(name));
    }
    let [item] = items.as_mut_slice() else {
        return Err(ImageError::new(
            "it holds several images, and --name names none of them; \
             leave out --name, or save one image alone",
        ));
    };
    item.names = vec![name.clone()];
    Ok(items)
}

/// Every image that the source lists. Since Docker 25 an archive has both `index.json` and
/// `manifest.json`. The first is preferred, because it keeps the images' digests.
fn list(source: &ImportSource) -> Result<Vec<CatalogImage>, ImageError> {
    let read = |name: &str| match source.find(Path::new(name))? {
        Some(_) => source.read(Path::new(name), MAX_MANIFEST_BYTES).map(Some),
        None => Ok(None),
    };

    let mut items = Vec::new();
    if let Some(index) = read("index.json")? {
        items = layout_items(Document::parse(&index)?.manifests)?;
    }
    if items.iter().all(|item| item.names.is_empty())
        && let Some(manifest) = read("manifest.json")?
    {
        let saved: Vec<SavedImage> = parse_json("manifest.json", &manifest)?;
        items = saved
            .into_iter()
            .map(saved_item)
            .collect::<Result<_, _>>()?;
    }

    if items.is_empty() {
        return Err(ImageError::new(
            "it lists no image in an index.json or a manifest.json; \
             give an OCI layout, or an archive from `docker save` (not `docker export`)",
        ));
    }
    Ok(items)
}

/// The images of an `index.json`. One that is listed under several names becomes one item.
fn layout_items(entries: Vec<Descriptor>) -> Result<Vec<CatalogImage>, ImageError> {
    let mut items: Vec<CatalogImage> = Vec::new();
    for PlatformGroup { name, entries } in group_platforms(entries)? {
        match items.iter_mut().find(|item| item.has_entries(&entries)) {
            Some(item) => item.names.extend(name),
            None => items.push(CatalogImage {
                names: Vec::from_iter(name),
                content: CatalogContent::Layout(entries),
            }),
        }
    }
    Ok(items)
}

fn group_platforms(entries: Vec<Descriptor>) -> Result<Vec<PlatformGroup>, ImageError> {
    let mut groups: Vec<PlatformGroup> = Vec::new();
    for entry in entries.into_iter().filter(|entry| !entry.is_attestation()) {
        let name = name_of(&entry)?;
        let is_other_platform = |other: &Descriptor| {
            entry.platform.is_stated() && other.platform.to_string() != entry.platform.to_string()
        };
        let own_group = groups
            .iter_mut()
            .find(|group| group.name == name && group.entries.iter().all(is_other_platform));
        match own_group {
            Some(group) => group.entries.push(entry),
            None => groups.push(PlatformGroup {
                name,
                entries: vec![entry],
            }),
        }
    }
    Ok(groups)
}

impl CatalogImage {
    fn has_entries(&self, entries: &[Descriptor]) -> bool {
        let CatalogContent::Layout(own) = &self.content else {
            return false;
        };
        let own = own.iter().map(|entry| &entry.digest);
        own.eq(entries.iter().map(|entry| &entry.digest))
    }
}

fn name_of(entry: &Descriptor) -> Result<Option<ImageName>, ImageError> {
    let full = entry.annotations.get("io.containerd.image.name");
    let reference = entry.annotations.get("org.opencontainers.image.ref.name");
    // The standard annotation is often a tag alone, which is no name.
    let reference = reference.filter(|text| text.contains(['/', ':']));
    full.or(reference).map(|text| parse_name(text)).transpose()
}

fn saved_item(image: SavedImage) -> Result<CatalogImage, ImageError> {
    let names = image.repo_tags.iter().map(|text| parse_name(text));
    Ok(CatalogImage {
        names: names.collect::<Result<_, _>>()?,
        content: CatalogContent::Saved(image),
    })
}

fn parse_name(text: &str) -> Result<ImageName, ImageError> {
    text.parse::<ImageName>()
        .map_err(|error| ImageError::new(error.to_string()))
}

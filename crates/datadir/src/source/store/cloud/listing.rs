//! Lists a folder, page by page.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use object_store::ObjectMeta;
use object_store::list::PaginatedListOptions;
use object_store::path::Path as Key;

use super::Target;

/// A page has up to 1,000 names, and in Azure 5,000.
const MAX_PAGES: usize = 10_000;

#[derive(Default)]
pub(super) struct Listing {
    pub objects: BTreeMap<String, ObjectVersion>,
    pub folders: BTreeSet<String>,
}

#[derive(Clone)]
pub(super) struct ObjectVersion {
    pub size: u64,
    pub etag: Option<String>,
}

impl From<ObjectMeta> for ObjectVersion {
    fn from(meta: ObjectMeta) -> Self {
        Self { size: meta.size, etag: meta.e_tag }
    }
}

impl PartialEq for ObjectVersion {
    /// Azure quotes an ETag in a header, but not in a listing.
    fn eq(&self, other: &Self) -> bool {
        let [a, b] = [self, other].map(|it| it.etag.as_deref().map(|it| it.trim_matches('"')));
        self.size == other.size && a == b
    }
}

impl Target {
    /// `object_store` can follow the pages itself, but would follow a loop for ever.
    pub(super) async fn list(self) -> Result<Listing, String> {
        let prefix = Some(format!("{}/", self.key)).filter(|it| it != "/");
        let failure = |why: &str| {
            format!("the listing that {} sent for {} {why}", self.store(), self.path.display())
        };
        let (mut listing, mut tokens, mut page_token) = (Listing::default(), HashSet::new(), None);
        loop {
            let delimiter = Some("/".into());
            let options = PaginatedListOptions { delimiter, page_token, ..Default::default() };
            let page = self.bucket.list_paginated(prefix.as_deref(), options).await;
            let page = page.map_err(|error| self.explain(&error))?;
            let folders = page.result.common_prefixes.iter().filter_map(Key::filename);
            listing.folders.extend(folders.map(str::to_owned));
            let mut is_repeated = false;
            // Some programs mark a folder with an empty object that has the folder's name.
            for object in page.result.objects.into_iter().filter(|it| it.location != self.key) {
                let name = object.location.filename().unwrap_or_default().to_owned();
                is_repeated |= listing.objects.insert(name, object.into()).is_some();
            }
            let Some(token) = page.page_token.filter(|it| !it.is_empty()) else {
                return Ok(listing);
            };
            if is_repeated || !tokens.insert(token.clone()) {
                return Err(failure("repeats itself and would never end"));
            } else if tokens.len() == MAX_PAGES {
                return Err(failure(&format!(
                    "has more than {MAX_PAGES} pages, which is the limit"
                )));
            }
            page_token = Some(token);
        }
    }
}

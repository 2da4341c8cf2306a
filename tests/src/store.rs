//! Where the proxies read Services, EndpointSlices and Nodes: an API server, or a folder of manifests.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Mutex};

use serde_json::Value;

use crate::{
    ApiServer, Host, lab_dir,
    object::{api_paths, identity},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A real etcd and kube-apiserver.
    Api,
    /// Files, with no control plane.
    Manifests,
}

pub struct Store {
    pub(crate) api: Option<ApiServer>,
    written: Mutex<BTreeMap<String, Value>>,
}

impl Store {
    pub(crate) fn new(source: Source, router: &Host) -> Self {
        let store = Self { api: (source == Source::Api).then(|| ApiServer::new(router)), written: Mutex::default() };
        fs::create_dir(store.manifests()).unwrap();
        store
    }

    /// The folder that holds one file for each object, whichever source the proxies read.
    pub fn manifests(&self) -> PathBuf {
        lab_dir().join("manifests")
    }

    /// Creates or replaces a Service, EndpointSlice or Node, status included.
    #[track_caller]
    pub fn put(&self, object: &Value) {
        let (collection, path) = api_paths(object);
        let before = self.written.lock().unwrap().get(&path).cloned();
        if before.as_ref() == Some(object) {
            return;
        }
        if let Some(api) = &self.api {
            match before {
                Some(_) => api.call("PUT", &path, Some(object)),
                None => api.call("POST", &collection, Some(object)),
            };
            if object["status"] != before.unwrap_or_default()["status"] {
                api.call("PUT", &format!("{path}/status"), Some(object));
            }
        }
        // A reader must never see half a file.
        let draft = lab_dir().join(format!("draft-{}", file_name(object)));
        fs::write(&draft, format!("{object:#}\n")).unwrap();
        fs::rename(draft, self.manifests().join(file_name(object))).unwrap();
        self.written.lock().unwrap().insert(path, object.clone());
    }

    /// Deletes an object that was `put`, if it is still there.
    #[track_caller]
    pub fn delete(&self, object: &Value) {
        let (_, path) = api_paths(object);
        if self.written.lock().unwrap().remove(&path).is_some() {
            if let Some(api) = &self.api {
                api.call("DELETE", &path, None);
            }
            fs::remove_file(self.manifests().join(file_name(object))).unwrap();
        }
    }

    pub(crate) fn objects(&self) -> Vec<Value> {
        self.written.lock().unwrap().values().cloned().collect()
    }
}

fn file_name(object: &Value) -> String {
    let parts: Vec<_> = identity(object).into_iter().filter(|part| !part.is_empty()).collect();
    format!("{}.json", parts.join("-").to_lowercase())
}

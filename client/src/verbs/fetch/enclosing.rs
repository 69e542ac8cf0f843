//! The loads whose loader is making the present call. It must not wait for them.

use std::sync::Arc;

use crate::client::Client;
use crate::key::Key;

tokio::task_local! {
    static INNERMOST: Arc<Enclosing>;
}

struct Enclosing {
    client: Client,
    /// Each with the CAS of its lease, by which another client of the same servers knows it.
    keys: Vec<(Key, Option<u64>)>,
    outer: Option<Arc<Enclosing>>,
}

/// Runs `loader` as the load of `keys`.
pub(super) fn enclose<F: Future>(
    client: Client,
    keys: Vec<(Key, Option<u64>)>,
    loader: F,
) -> impl Future<Output = F::Output> {
    let outer = INNERMOST.try_with(Arc::clone).ok();
    let load = Enclosing {
        client,
        keys,
        outer,
    };
    INNERMOST.scope(Arc::new(load), loader)
}

fn any(test: impl Fn(&Enclosing) -> bool) -> bool {
    let search = |innermost: &Arc<Enclosing>| {
        std::iter::successors(Some(&**innermost), |load| load.outer.as_deref()).any(test)
    };
    INNERMOST.try_with(search).unwrap_or(false)
}

impl Client {
    pub(crate) fn is_in_loader(&self) -> bool {
        any(|load| Arc::ptr_eq(&load.client.shared, &self.shared))
    }

    pub(super) fn is_in_loader_of(&self, key: &Key, cas: Option<u64>) -> bool {
        any(|load| {
            let is_ours = Arc::ptr_eq(&load.client.shared, &self.shared);
            let mut leases = load.keys.iter().filter(|(loaded, _)| loaded == key);
            leases.any(|(_, lease)| is_ours || (cas.is_some() && *lease == cas))
        })
    }
}

//! The example service, as two processes that share servers and a database.

#[path = "../../client/examples/axum_service/database.rs"]
mod database;
#[path = "../../client/examples/axum_service/http.rs"]
mod http;
mod process;
#[path = "../../client/examples/axum_service/service.rs"]
mod service;

use futures_util::future::join_all;
use memshard_tests::{Backend, Fleet, connect, eventually, on_both};
use tempfile::TempDir;

use crate::database::{Database, User};
use crate::process::Process;
use crate::service::REQUESTS_A_MINUTE;

on_both!(
    a_row_or_its_absence_is_read_once_for_both,
    invalidating_a_tenant_spares_the_others,
    sessions_and_the_rate_limit_are_shared,
    one_import_runs_at_a_time,
    rows_are_served_while_the_cache_is_down,
);

const ADA: &str = r#"{"name":"Ada"}"#;
const GRACE: &str = r#"{"name":"Grace"}"#;

struct Site {
    processes: [Process; 2],
    fleet: Fleet,
    folder: TempDir,
}

impl Site {
    async fn start(backend: Backend) -> Site {
        let (fleet, folder) = (backend.fleet(2).await, TempDir::new().unwrap());
        let servers = format!("memcache://{}?timeout=20s", fleet.addresses().join(","));
        let start = || Process::start(&servers, folder.path());
        let processes = tokio::join!(start(), start()).into();
        Site {
            processes,
            fleet,
            folder,
        }
    }

    async fn database_reads(&self) -> u64 {
        let [a, b] = &self.processes;
        a.metric("database_reads_total").await + b.metric("database_reads_total").await
    }

    async fn write_behind_the_cache(&self, tenant: u64, id: u64, name: &str) {
        let (database, name) = (Database::new(self.folder.path().into()), name.into());
        database.write(tenant, id, User { name }).await.unwrap();
    }
}

async fn a_row_or_its_absence_is_read_once_for_both(backend: Backend) {
    let site = Site::start(backend).await;
    let [a, b] = &site.processes;
    let crowd = || {
        join_all(
            [a, b]
                .repeat(10)
                .into_iter()
                .map(|it| it.get("/tenants/1/users/7")),
        )
    };
    assert_eq!(crowd().await, vec![(404, String::new()); 20]);
    assert_eq!(site.database_reads().await, 1);
    for (writer, row, reads) in [(a, ADA, 2), (b, GRACE, 3)] {
        assert_eq!(writer.send("PUT /tenants/1/users/7", row).await.0, 204);
        assert_eq!(crowd().await, vec![(200, row.to_owned()); 20]);
        assert_eq!(site.database_reads().await, reads);
    }
    assert!(b.metric("memshard_hits_total").await > 0);
}

async fn invalidating_a_tenant_spares_the_others(backend: Backend) {
    let site = Site::start(backend).await;
    let [a, b] = &site.processes;
    let rows = [(1, 7, GRACE), (1, 8, GRACE), (2, 7, ADA)];
    for (tenant, id, _) in rows {
        site.write_behind_the_cache(tenant, id, "Ada").await;
        assert_eq!(a.get(&format!("/tenants/{tenant}/users/{id}")).await.1, ADA);
        site.write_behind_the_cache(tenant, id, "Grace").await;
    }
    assert_eq!(b.send("POST /tenants/1/invalidate", "").await.0, 204);
    for (tenant, id, row) in rows {
        assert_eq!(a.get(&format!("/tenants/{tenant}/users/{id}")).await.1, row);
    }
}

async fn sessions_and_the_rate_limit_are_shared(backend: Backend) {
    let site = Site::start(backend).await;
    let [a, b] = &site.processes;
    let session = format!("/sessions/{}", a.send("POST /sessions", ADA).await.1);
    assert_eq!(b.get(&session).await, (200, ADA.into()));
    assert_eq!(b.send(&format!("DELETE {session}"), "").await.0, 204);
    assert_eq!(a.get(&session).await.0, 401);
    assert_eq!(
        a.get(&format!("/sessions/{}", "a%20".repeat(500))).await.0,
        401
    );

    let mut refused = 0;
    for _ in 0..REQUESTS_A_MINUTE / 2 + 5 {
        let pair = join_all([a, b].map(|it| it.get("/tenants/1/users/7"))).await;
        refused += pair.iter().filter(|(status, _)| *status == 429).count();
    }
    assert_eq!(refused, 10);
    assert_eq!(a.get("/tenants/2/users/7").await.0, 404);
}

async fn one_import_runs_at_a_time(backend: Backend) {
    let site = Site::start(backend).await;
    let [a, b] = &site.processes;
    let observer = connect(site.fleet.addresses()).await;
    let is_locked = async || observer.get::<String>("import:1").await.unwrap().is_some();
    assert_eq!(b.get("/tenants/1/users/7").await.0, 404);

    let (import, rows) = ("POST /tenants/1/import", format!(r#"{{"7":{ADA}}}"#));
    let slow = http::begin(a.address, import, rows.len()).await.unwrap();
    eventually("the lock to be taken", is_locked).await;
    assert_eq!(b.send(import, "").await.0, 409);
    assert_eq!(b.send("POST /tenants/2/import", "{}").await.0, 204);
    assert_eq!(http::finish(slow, &rows).await.unwrap().0, 204);
    assert_eq!(b.get("/tenants/1/users/7").await.1, ADA);

    assert_eq!(b.send(import, "not JSON").await.0, 400);
    eventually("the lock to be freed", async || !is_locked().await).await;
}

async fn rows_are_served_while_the_cache_is_down(backend: Backend) {
    let site = Site::start(backend).await;
    let [a, b] = &site.processes;
    site.write_behind_the_cache(1, 7, "Ada").await;
    assert_eq!(
        (a.get("/ready").await.0, a.metric("memshard_up").await),
        (200, 2)
    );

    (0..2).for_each(|index| site.fleet[index].kill());
    let (status, why) = a.get("/ready").await;
    assert_eq!(status, 503);
    assert!(
        site.fleet.addresses().iter().all(|it| why.contains(it)),
        "{why}"
    );
    assert_eq!(b.get("/tenants/1/users/7").await, (200, ADA.into()));
    assert_eq!(b.send("POST /sessions", ADA).await.0, 503);

    for index in 0..2 {
        site.fleet[index].restart().await;
    }
    eventually("readiness", async || a.get("/ready").await.0 == 200).await;
}

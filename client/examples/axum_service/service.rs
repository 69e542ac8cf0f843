//! The routes, and what each does with the cache.
//!
//! When the cache is down, rows come from the database and the rate limit lets everyone in.
//! Sessions and the lock live only in the cache, so they answer 503, as does a write whose old row
//! could not be deleted.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::{FromRequest, Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use memshard::{BoxError, Client, ErrorKind, FetchError, Freshness, Loaded, Ttl};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::Deserialize;

use crate::database::{Database, User};

pub const REQUESTS_A_MINUTE: u64 = 100;
const SESSION_IDLE: Ttl = Ttl::secs(1800);
const LONGEST_IMPORT_STEP: Ttl = Ttl::secs(30);

#[derive(Clone)]
struct App {
    cache: Client,
    sessions: Client,
    database: Database,
}

#[derive(Deserialize)]
struct Tenant {
    tenant: u64,
}

pub fn routes(cache: Client, database: Database) -> Result<Router, BoxError> {
    // A token is the visitor's text, so it may be no valid key.
    let sessions = cache.with_prefix("session:")?.with_key_hashing()?;
    let app = App {
        cache,
        sessions,
        database,
    };
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let metrics = async move |State(app): State<App>| {
        app.cache.record_metrics();
        prometheus.render()
    };
    Ok(Router::new()
        .route(
            "/tenants/{tenant}/users/{id}",
            get(read_user).put(write_user),
        )
        .route("/tenants/{tenant}/import", post(import))
        .route("/tenants/{tenant}/invalidate", post(invalidate))
        .route_layer(from_fn_with_state(app.clone(), limit_rate))
        .route("/sessions", post(log_in))
        .route("/sessions/{token}", get(read_session).delete(log_out))
        .route("/ready", get(ready))
        .route("/metrics", get(metrics))
        .with_state(app))
}

/// Every row's key holds its tenant's generation, so deleting this key drops them all. A generation
/// is random: a counter that was evicted would start again, and bring old rows back.
fn generation_key(tenant: u64) -> String {
    format!("generation:{tenant}")
}

fn user_key(tenant: u64, generation: &str, id: u64) -> String {
    format!("user:{tenant}:{generation}:{id}")
}

fn random_token() -> Result<String, BoxError> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| error.to_string())?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

async fn read_user(
    State(App {
        cache, database, ..
    }): State<App>,
    Path((tenant, id)): Path<(u64, u64)>,
) -> Result<Json<User>, Failure> {
    let new = || async { random_token() };
    let generation = cache
        .fetch(generation_key(tenant), Ttl::secs(86_400), new)
        .await?;
    let freshness = Freshness::from(Ttl::secs(300))
        .refresh_ahead(Duration::from_secs(30))
        .absent_for(Ttl::secs(60));
    let load = move || async move {
        let row = database.read(tenant, id).await?;
        Ok::<_, BoxError>(Loaded::from(row.map(memshard::Json)))
    };
    let row = cache
        .fetch_ahead(user_key(tenant, &generation, id), freshness, load)
        .await?;
    Ok(Json(row.ok_or(StatusCode::NOT_FOUND)?.0))
}

/// A handler is dropped when its visitor hangs up. A task is not, so no write is left without its
/// delete.
async fn run_to_end(
    work: impl Future<Output = Result<StatusCode, Failure>> + Send + 'static,
) -> Result<StatusCode, Failure> {
    tokio::spawn(work).await.map_err(BoxError::from)?
}

/// The database comes first. The delete then wins over any load that read the old row.
async fn write_user(
    State(App {
        cache, database, ..
    }): State<App>,
    Path((tenant, id)): Path<(u64, u64)>,
    Json(user): Json<User>,
) -> Result<StatusCode, Failure> {
    run_to_end(async move {
        database.write(tenant, id, user).await?;
        // The client sends a failed delete again when its server is back.
        match cache.get::<String>(generation_key(tenant)).await {
            Ok(Some(generation)) => cache.delete(user_key(tenant, &generation, id)).await?,
            _ => cache.delete(generation_key(tenant)).await?,
        };
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}

async fn invalidate(
    State(app): State<App>,
    Path(tenant): Path<u64>,
) -> Result<StatusCode, Failure> {
    app.cache.delete(generation_key(tenant)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// One import for each tenant at a time, across processes. An early return frees the lock too.
async fn import(
    State(App {
        cache, database, ..
    }): State<App>,
    Path(tenant): Path<u64>,
    upload: Request,
) -> Result<StatusCode, Failure> {
    let lock = cache
        .lock(format!("import:{tenant}"), LONGEST_IMPORT_STEP)
        .await?;
    let lock = lock.ok_or(StatusCode::CONFLICT)?;
    let users = Json::<BTreeMap<u64, User>>::from_request(upload, &()).await;
    let Json(users) = users.map_err(|rejection| rejection.status())?;
    run_to_end(async move {
        let written = async {
            for (id, user) in users {
                if !lock.extend(LONGEST_IMPORT_STEP).await? {
                    return Err(Failure(StatusCode::CONFLICT));
                }
                database.write(tenant, id, user).await?;
            }
            Ok(StatusCode::NO_CONTENT)
        }
        .await;
        // Half an import changes rows too.
        cache.delete(generation_key(tenant)).await?;
        lock.release().await?;
        written
    })
    .await
}

/// A tenant's minute starts with its first request.
async fn limit_rate(
    State(app): State<App>,
    Path(Tenant { tenant }): Path<Tenant>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    match app
        .cache
        .incr_or_create(format!("rate:{tenant}"), 1, Ttl::secs(60))
        .await
    {
        Ok(count) if count > REQUESTS_A_MINUTE => Err(StatusCode::TOO_MANY_REQUESTS.into()),
        Err(error) if !error.is_outage() => Err(error.into()),
        _ => Ok(next.run(request).await),
    }
}

/// A real service would check a password here.
async fn log_in(State(app): State<App>, Json(user): Json<User>) -> Result<String, Failure> {
    let token = random_token()?;
    app.sessions
        .set(&token, memshard::Json(user), SESSION_IDLE)
        .await?;
    Ok(token)
}

async fn read_session(
    State(app): State<App>,
    Path(token): Path<String>,
) -> Result<Json<User>, Failure> {
    let session = app.sessions.get_and_touch(token, SESSION_IDLE).await?;
    let memshard::Json(user) = session.ok_or(StatusCode::UNAUTHORIZED)?;
    Ok(Json(user))
}

async fn log_out(State(app): State<App>, Path(token): Path<String>) -> Result<StatusCode, Failure> {
    app.sessions.delete(token).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn ready(State(app): State<App>) -> (StatusCode, String) {
    match app.cache.ready().await {
        Ok(()) => (StatusCode::OK, "ready".into()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
    }
}

struct Failure(StatusCode);

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.0.into_response()
    }
}

impl From<StatusCode> for Failure {
    fn from(status: StatusCode) -> Failure {
        Failure(status)
    }
}

impl From<BoxError> for Failure {
    fn from(error: BoxError) -> Failure {
        let cache_error = error.downcast_ref::<memshard::Error>();
        match cache_error.map(memshard::Error::kind) {
            // Its message names the key, which may hold a session's token.
            Some(ErrorKind::Decode) => {
                eprintln!("a request failed: a cached value does not decode")
            }
            _ => eprintln!("a request failed: {error}"),
        }
        Failure(match cache_error {
            Some(error) if error.is_outage() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        })
    }
}

impl From<memshard::Error> for Failure {
    fn from(error: memshard::Error) -> Failure {
        BoxError::from(error).into()
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Failure {
        BoxError::from(error).into()
    }
}

impl From<FetchError<BoxError>> for Failure {
    fn from(error: FetchError<BoxError>) -> Failure {
        error.into_error::<BoxError>().into()
    }
}

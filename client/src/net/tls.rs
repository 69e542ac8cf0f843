//! TLS settings, and the handshake.

use std::fmt;
use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{self, CertificateError, ClientConfig, RootCertStore};

use super::Transport;
use crate::error::{Error, ErrorKind, Result};

/// TLS settings, for [`Builder::tls`](crate::Builder::tls). Needs the `tls` feature.
///
/// Certificates are always verified: against the platform's roots unless
/// [`ca`](Tls::ca) is given, and for the server's host unless
/// [`server_name`](Tls::server_name) is. Unix sockets stay plain.
#[derive(Clone, Default)]
pub struct Tls {
    ca: Option<Vec<u8>>,
    identity: Option<(Vec<u8>, Vec<u8>)>,
    server_name: Option<String>,
}

impl Tls {
    /// Verifies servers against the platform's roots.
    pub fn new() -> Tls {
        Tls::default()
    }

    /// Trusts only the certificates in this PEM text.
    #[must_use]
    pub fn ca(mut self, pem: impl Into<Vec<u8>>) -> Tls {
        self.ca = Some(pem.into());
        self
    }

    /// Presents this PEM certificate chain, with its PEM private key, to servers that ask.
    #[must_use]
    pub fn client_certificate(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Tls {
        self.identity = Some((chain.into(), key.into()));
        self
    }

    /// Expects this name in every server's certificate, as when servers are listed by address.
    #[must_use]
    pub fn server_name(mut self, name: impl Into<String>) -> Tls {
        self.server_name = Some(name.into());
        self
    }

    /// Reads the platform's roots from disk, so it belongs on a blocking thread.
    pub(crate) fn connector(&self) -> Result<Connector> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(pem) => certificates("the CA", pem)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err(Error::config(
                "TLS: there is no usable CA certificate to trust",
            ));
        }
        let config = ClientConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ))
        .with_safe_default_protocol_versions()
        .map_err(Error::config)?
        .with_root_certificates(roots);
        let mut config = match &self.identity {
            None => config.with_no_client_auth(),
            Some((chain, key)) => {
                // The parser's own message can quote a line of the key.
                let key = PrivateKeyDer::from_pem_slice(without_bom(key))
                    .map_err(|_| Error::config("TLS: the client key is not a PEM private key"))?;
                config
                    .with_client_auth_cert(certificates("the client certificate", chain)?, key)
                    .map_err(|error| {
                        Error::config(format_args!("TLS: the client certificate: {error}"))
                            .caused_by(error)
                    })?
            }
        };
        // A memcached that verifies clients fails every resumed handshake.
        config.resumption = rustls::client::Resumption::disabled();
        let name = self
            .server_name
            .clone()
            .map(ServerName::try_from)
            .transpose();
        Ok(Connector {
            connector: Arc::new(config).into(),
            name: name
                .map_err(|error| Error::config(format_args!("TLS: the server name: {error}")))?,
        })
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls")
            .field("server_name", &self.server_name)
            .finish_non_exhaustive()
    }
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

fn certificates(what: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let parsed = CertificateDer::pem_slice_iter(without_bom(pem)).collect::<Result<Vec<_>, _>>();
    let parsed = parsed.ok().filter(|certificates| !certificates.is_empty());
    parsed.ok_or_else(|| Error::config(format_args!("TLS: {what} is not a PEM certificate")))
}

#[derive(Clone)]
pub(crate) struct Connector {
    connector: TlsConnector,
    name: Option<ServerName<'static>>,
}

impl Connector {
    pub(super) async fn secure(
        &self,
        host: &str,
        stream: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = match &self.name {
            Some(name) => name.clone(),
            None => ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
        };
        self.connector.connect(name, stream).await
    }
}

impl Transport for TlsStream<TcpStream> {
    fn tcp(&self) -> Option<&TcpStream> {
        Some(self.get_ref().0)
    }

    fn is_tls(&self) -> bool {
        true
    }
}

/// The TLS error inside `error`, if there is one.
pub(super) fn explain(error: &io::Error) -> Option<Error> {
    let error = error.get_ref()?.downcast_ref::<rustls::Error>()?;
    let hint = match error {
        rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        ) => " (the server's certificate is not signed by a trusted CA)",
        rustls::Error::InvalidMessage(_) => " (the server may not be using TLS)",
        rustls::Error::AlertReceived(_) => {
            " (the server may want a client certificate, or another one)"
        }
        _ => "",
    };
    Some(Error::new(ErrorKind::Tls, format!("TLS: {error}{hint}")).caused_by(error.clone()))
}

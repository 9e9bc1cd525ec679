//! The URL of a service that the sidecar itself calls, such as a webhook.

use std::{error::Error, fmt, sync::Arc};

use http::{Request, Response, header::HOST};
use hyper::body::Incoming;
use rustls::ClientConfig;
use url::{Position, Url};

use super::{Body, Outbound};
use crate::net::{
    Stream, tcp,
    tls::{self, TlsError},
};

/// It prints as its host and port alone, since a path or query often holds a token.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ServiceUrl(Url);

/// Makes a connection for each request.
#[derive(Clone)]
pub struct ServiceClient {
    pub url: ServiceUrl,
    tls: Option<Arc<ClientConfig>>,
}

impl ServiceUrl {
    /// The error completes a sentence that starts with the key's name.
    pub fn parse(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).map_err(|error| format!("is not a URL: {error}"))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err("is an http:// or https:// URL".into());
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err("takes no user or password".into());
        }
        Ok(Self(url))
    }

    fn authority(&self) -> &str {
        &self.0[Position::BeforeHost..Position::AfterPort]
    }
}

impl ServiceClient {
    /// An `https` service needs a certificate that the system's roots know.
    pub fn new(url: &ServiceUrl) -> Result<Self, TlsError> {
        let tls = (url.0.scheme() == "https").then(|| tls::client_config(None, None));
        Ok(Self { url: url.clone(), tls: tls.transpose()?.map(Arc::new) })
    }

    /// Fills in the request's target and `Host`. Any status but success is an error.
    pub async fn send(
        &self,
        request: http::request::Builder,
        body: Body,
    ) -> Result<Response<Incoming>, Box<dyn Error + Send + Sync>> {
        let url = &self.url.0;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let tcp = tcp::connect((host, url.port_or_known_default().unwrap_or_default())).await?;
        let stream: Stream = match &self.tls {
            Some(config) => Box::new(tls::connect(config.clone(), host, tcp).await?),
            None => Box::new(tcp),
        };
        let request: Request<Body> = request
            .uri(&url[Position::BeforePath..Position::AfterQuery])
            .header(HOST, self.url.authority())
            .body(body)?;
        let response = Outbound::handshake(stream).await?.send(Box::new(request), drop).await;
        match response.map_err(|error| error.cause)? {
            response if response.status().is_success() => Ok(response),
            response => Err(format!("status {}", response.status()).into()),
        }
    }
}

impl fmt::Display for ServiceUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.authority())
    }
}

impl fmt::Debug for ServiceUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ServiceUrl({self})")
    }
}

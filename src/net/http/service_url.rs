//! The URL of a service that the sidecar itself calls, such as a webhook.

use std::{error::Error, fmt, sync::Arc};

use http::{
    Request, Response, Uri,
    header::HOST,
    uri::{Authority, Scheme},
};
use hyper::body::Incoming;
use rustls::ClientConfig;

use super::{Body, Outbound};
use crate::net::{
    Stream, in_ascii, tcp,
    tls::{self, TlsError},
};

/// It prints as its host and port alone, since a path or query often holds a token.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ServiceUrl {
    is_secure: bool,
    authority: Authority,
    port: u16,
    target: String,
}

/// Makes a connection for each request.
#[derive(Clone)]
pub struct ServiceClient {
    pub url: ServiceUrl,
    tls: Option<Arc<ClientConfig>>,
}

impl ServiceUrl {
    /// The error completes a sentence that starts with the key's name.
    pub fn parse(text: &str) -> Result<Self, String> {
        let url: Uri = in_ascii(text).parse().map_err(|error| format!("is not a URL: {error}"))?;
        let is_secure = url.scheme() == Some(&Scheme::HTTPS);
        let authority =
            url.authority().filter(|_| is_secure || url.scheme() == Some(&Scheme::HTTP));
        let authority = authority.ok_or("is an http:// or https:// URL")?.clone();
        if authority.as_str().contains('@') {
            return Err("takes no user or password".into());
        }
        let port = match authority.port_u16() {
            _ if authority.host().is_empty() => return Err("has no host".into()),
            Some(port) => port,
            None if authority.as_str() != authority.host() => return Err("has a wrong port".into()),
            None if is_secure => 443,
            None => 80,
        };
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        Ok(Self { is_secure, authority, port, target: format!("{}{query}", url.path()) })
    }
}

impl ServiceClient {
    /// An `https` service needs a certificate that the system's roots know.
    pub fn new(url: &ServiceUrl) -> Result<Self, TlsError> {
        let tls = url.is_secure.then(|| tls::client_config(None, None));
        Ok(Self { url: url.clone(), tls: tls.transpose()?.map(Arc::new) })
    }

    /// Fills in the request's target and `Host`. Any status but success is an error.
    pub async fn send(
        &self,
        request: http::request::Builder,
        body: Body,
    ) -> Result<Response<Incoming>, Box<dyn Error + Send + Sync>> {
        let ServiceUrl { authority, port, target, .. } = &self.url;
        let host = authority.host().trim_matches(['[', ']']);
        let tcp = tcp::connect((host, *port)).await?;
        let stream: Stream = match &self.tls {
            Some(config) => Box::new(tls::connect(config.clone(), host, tcp).await?),
            None => Box::new(tcp),
        };
        let request: Request<Body> =
            request.uri(target).header(HOST, authority.as_str()).body(body)?;
        let response = Outbound::handshake(stream).await?.send(Box::new(request), drop).await;
        match response.map_err(|error| error.cause)? {
            response if response.status().is_success() => Ok(response),
            response => Err(format!("status {}", response.status()).into()),
        }
    }
}

impl fmt::Display for ServiceUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.authority.as_str())
    }
}

impl fmt::Debug for ServiceUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ServiceUrl({self})")
    }
}

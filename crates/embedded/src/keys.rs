//! TLS 1.3 between a job's agents, with raw public keys (RFC 7250) in place of certificates.
//!
//! Each agent makes a key when it starts, and trusts only the keys that it read in the job's store.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::aws_lc_rs::{default_provider, sign::any_eddsa_type};
use rustls::crypto::verify_tls13_signature_with_raw_key;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible,
    ServerConfig, SignatureScheme, version::TLS13,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

#[derive(Clone)]
pub struct Identity {
    /// Its SubjectPublicKeyInfo, in hexadecimal.
    pub public: String,
    key: Arc<CertifiedKey>,
}

impl Identity {
    pub fn generate() -> io::Result<Self> {
        Self::from_secret(&Self::new_secret()?)
    }

    /// PKCS #8, in hexadecimal.
    pub fn new_secret() -> io::Result<String> {
        Ed25519KeyPair::generate()
            .and_then(|pair| pair.to_pkcs8v1())
            .map(hex::encode)
            .map_err(io::Error::other)
    }

    pub fn from_secret(secret: &str) -> io::Result<Self> {
        let secret = hex::decode(secret).map_err(io::Error::other)?;
        let key = any_eddsa_type(&secret.into()).map_err(io::Error::other)?;
        let public = key.public_key().ok_or_else(|| io::Error::other("the key has no public part"))?.to_vec();
        Ok(Self { public: hex::encode(&public), key: Arc::new(CertifiedKey::new(vec![public.into()], key)) })
    }

    pub fn acceptor(&self, clients: Arc<Trusted>) -> io::Result<TlsAcceptor> {
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.key.clone())));
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }

    pub fn connector(&self, server: &str) -> io::Result<TlsConnector> {
        let mut config = ClientConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Trusted(Mutex::new([server.into()].into()))))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.key.clone())));
        (config.resumption, config.enable_sni) = (Resumption::disabled(), false);
        Ok(Arc::new(config).into())
    }
}

/// The public keys that a peer may have.
#[derive(Debug, Default)]
pub struct Trusted(Mutex<HashSet<String>>);

impl Trusted {
    pub fn add(&self, public: String) {
        self.0.lock().insert(public);
    }

    fn check(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        let is_known = self.0.lock().contains(&hex::encode(presented));
        is_known.then_some(()).ok_or(CertificateError::UnknownIssuer.into())
    }
}

type Signed = Result<HandshakeSignatureValid, Error>;

/// The two traits have these methods in common, and no common parent.
macro_rules! raw_key_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Signed {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            text: &[u8],
            key: &CertificateDer<'_>,
            by: &DigitallySignedStruct,
        ) -> Signed {
            let algorithms = default_provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(text, &key.as_ref().into(), by, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Trusted {
    raw_key_signatures!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for Trusted {
    raw_key_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the server accepts the client, and the client the server.
    async fn handshake(server: &Identity, trusts: &str, client: &Identity, expects: &str) -> (bool, bool) {
        let (clients, (near, far)) = (Arc::<Trusted>::default(), tokio::io::duplex(1 << 16));
        clients.add(trusts.into());
        let (accepted, connected) = tokio::join!(
            server.acceptor(clients).unwrap().accept(far),
            client.connector(expects).unwrap().connect("job".try_into().unwrap(), near)
        );
        (accepted.is_ok(), connected.is_ok())
    }

    #[tokio::test]
    async fn a_link_needs_the_secret_key_at_both_ends() {
        let [leader, member, stranger] = [(); 3].map(|()| Identity::generate().unwrap());
        // All that a reader of the job's store has.
        let posing_as = |other: &Identity| Identity {
            public: other.public.clone(),
            key: Arc::new(CertifiedKey::new(other.key.cert.clone(), stranger.key.key.clone())),
        };

        assert_eq!(handshake(&leader, &member.public, &member, &leader.public).await, (true, true));
        for client in [&stranger, &posing_as(&member)] {
            assert!(!handshake(&leader, &member.public, client, &leader.public).await.0);
        }
        for server in [&stranger, &posing_as(&leader)] {
            assert!(!handshake(server, &member.public, &member, &leader.public).await.1);
        }
    }
}

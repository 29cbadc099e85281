//! A connection to MySQL or MariaDB. The usual drivers cannot ask MariaDB for the text of
//! statements.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use mysql_common::auth::plugins::{AuthProc, ChallengeResponsePlugin, Context};
use mysql_common::constants::CapabilityFlags as Can;
use mysql_common::io::ParseBuf;
use mysql_common::packets::{
    AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest,
};
use mysql_common::proto::MySerialize;
use mysql_common::proto::codec::PacketCodec;

use crate::invalidation::database::{Database, Server, behind_pooler, too_old, version_numbers};
use crate::invalidation::error::{FollowError, take};
use crate::net::blocking::{BlockingConnection, IO_TIMEOUT};

pub const MAX_PACKET_BYTES: u32 = 1 << 30;
const UTF8MB4: u8 = 45;
const COM_QUERY: u8 = 3;
const OK: u8 = 0;
const MORE: u8 = 1;
const NULL: u8 = 0xfb;
/// Also a request to log in another way.
const END: u8 = 0xfe;
const ERROR: u8 = 0xff;
const ACCESS_DENIED: [&str; 5] = ["1045", "1130", "1698", "3118", "3159"];
/// The proxies that put their name in the greeting's version.
const PROXIES: [&str; 4] = ["MaxScale", "PlanetScale", "ProxySQL", "Vitess"];

/// One row of a query's result, as text.
pub type Row = Vec<String>;

/// A logged-in connection, for queries or for the stream of the log.
pub struct Connection {
    pub transport: BlockingConnection,
    server: Arc<Server>,
    codec: PacketCodec,
    /// A packet that has arrived in part.
    packet: Vec<u8>,
    timeout: Duration,
    pub is_mariadb: bool,
}

struct AuthContext<'a> {
    database: &'a Database,
    has_tls: bool,
    is_unix: bool,
    scramble: Vec<u8>,
}

impl Connection {
    pub fn open(database: &Database) -> Result<Self, FollowError> {
        database.connect_and_log_in(|transport, server| {
            let mut codec = PacketCodec::default();
            codec.max_allowed_packet = 2 * MAX_PACKET_BYTES as usize;
            let mut connection = Self {
                transport,
                server,
                codec,
                packet: Vec::new(),
                timeout: IO_TIMEOUT,
                is_mariadb: false,
            };
            match connection.within(database.connect_timeout, |it| it.log_in(database)) {
                Err(error) if ACCESS_DENIED.contains(&error.code()) => {
                    Err(FollowError::unfit(error.to_string()))
                }
                outcome => outcome.and_then(|()| connection.refuse_proxysql()).map(|()| connection),
            }
        })
    }

    /// In the rows, NULL is the empty text.
    pub fn query(&mut self, statement: &str) -> Result<Vec<Row>, FollowError> {
        self.command(&[&[COM_QUERY], statement.as_bytes()].concat())?;
        let mut rows = Vec::new();
        if self.receive()?.first() == Some(&OK) {
            return Ok(rows);
        }
        while !is_end(&self.receive()?) {}
        loop {
            let packet = self.receive()?;
            if is_end(&packet) {
                return Ok(rows);
            }
            let (mut rest, mut row) = (&packet[..], Row::new());
            while let Some(&first) = rest.first() {
                let text =
                    if first == NULL { &take(&mut rest, 1)?[1..] } else { counted(&mut rest)? };
                row.push(String::from_utf8_lossy(text).into());
            }
            rows.push(row);
        }
    }

    /// One column of the first row.
    pub fn value(&mut self, statement: &str, column: usize) -> Result<String, FollowError> {
        Ok(self
            .query(statement)?
            .into_iter()
            .next()
            .and_then(|row| row.into_iter().nth(column))
            .unwrap_or_default())
    }

    /// Runs `ask` with another timeout.
    pub fn within<T>(&mut self, timeout: Duration, ask: impl FnOnce(&mut Self) -> T) -> T {
        self.timeout = timeout;
        let answer = ask(self);
        self.timeout = IO_TIMEOUT;
        answer
    }

    pub fn command(&mut self, packet: &[u8]) -> Result<(), FollowError> {
        self.codec.reset_seq_id();
        self.send(packet)
    }

    pub fn receive(&mut self) -> Result<Vec<u8>, FollowError> {
        loop {
            match self.next_packet()? {
                Some(packet) => return Ok(packet),
                None => self.transport.await_input(self.timeout)?,
            }
        }
    }

    pub fn poll_input(&mut self, timeout: Duration) -> io::Result<()> {
        self.transport.poll_input(timeout)
    }

    /// The next packet that has arrived whole. It does not wait for one.
    pub fn next_packet(&mut self) -> Result<Option<Vec<u8>>, FollowError> {
        if !self
            .codec
            .decode(&mut self.transport.input, &mut self.packet)
            .map_err(io::Error::other)?
        {
            return Ok(None);
        }
        let packet = std::mem::take(&mut self.packet);
        let [ERROR, low, high, text @ ..] = &packet[..] else { return Ok(Some(packet)) };
        let text = text.strip_prefix(b"#").and_then(|state| state.get(5..)).unwrap_or(text);
        let code = u16::from_le_bytes([*low, *high]).to_string();
        Err(FollowError::Refused {
            code,
            message: String::from_utf8_lossy(text).replace(char::is_control, " "),
        })
    }

    fn send(&mut self, mut packet: &[u8]) -> Result<(), FollowError> {
        let mut framed = BytesMut::new();
        self.codec.encode(&mut packet, &mut framed).map_err(io::Error::other)?;
        Ok(self.transport.send(&framed)?)
    }

    fn check_version(&self, version: &str) -> Result<(), FollowError> {
        let is_named = |proxy: &&str| version.to_lowercase().contains(&proxy.to_lowercase());
        if let Some(proxy) = PROXIES.into_iter().find(is_named) {
            return Err(behind_pooler(proxy));
        }
        if version == "5.5.30" {
            return Err(behind_pooler("ProxySQL, which greets as MySQL 5.5.30"));
        }
        let (product, version, oldest) = if self.is_mariadb {
            // MariaDB 10 puts this first, for replicas that read only one digit.
            ("MariaDB", version.strip_prefix("5.5.5-").unwrap_or(version), "10.5")
        } else {
            ("MySQL", version, "8.0.1")
        };
        let numbers = version_numbers(version);
        if !numbers.is_empty() && numbers < version_numbers(oldest) {
            return Err(too_old(product, version.split('-').next().unwrap_or(version), oldest));
        }
        Ok(())
    }

    /// ProxySQL may greet with any version, but it answers exactly this statement itself.
    fn refuse_proxysql(&mut self) -> Result<(), FollowError> {
        if self.value("select @@version_comment limit 1", 0)?.contains("ProxySQL") {
            return Err(behind_pooler("ProxySQL"));
        }
        Ok(())
    }

    fn log_in(&mut self, database: &Database) -> Result<(), FollowError> {
        let packet = self.receive()?;
        let greeting: HandshakePacket = ParseBuf(&packet).parse(())?;
        self.is_mariadb = greeting.server_version_str().contains("MariaDB");
        self.check_version(&greeting.server_version_str())?;
        let mut can = Can::CLIENT_PROTOCOL_41
            | Can::CLIENT_SECURE_CONNECTION
            | Can::CLIENT_LONG_PASSWORD
            | Can::CLIENT_PLUGIN_AUTH
            | Can::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA;
        if database.wants_tls(&self.server, greeting.capabilities().contains(Can::CLIENT_SSL))? {
            can |= Can::CLIENT_SSL;
            self.send(&serialized(&SslRequest::new(can, MAX_PACKET_BYTES, UTF8MB4)))?;
            database.start_tls(&self.server, &mut self.transport)?;
        }
        let mut login = AuthContext {
            database,
            has_tls: self.transport.has_tls(),
            is_unix: self.server.is_unix(),
            scramble: greeting.nonce(),
        };
        let plugin =
            greeting.auth_plugin().filter(|plugin| *plugin == AuthPlugin::CachingSha2Password);
        let plugin = plugin.unwrap_or(AuthPlugin::MysqlNativePassword);
        let mut procedure = login.begin(&plugin)?;
        let (proof, user) =
            (login.answer(&mut procedure, &login.scramble)?, Some(database.user.as_bytes()));
        let response = HandshakeResponse::new(
            proof,
            (8, 0, 0),
            user,
            None::<&[u8]>,
            Some(plugin),
            can,
            None,
            MAX_PACKET_BYTES,
        );
        self.send(&serialized(&response))?;
        loop {
            let packet = self.receive()?;
            let answer = match packet.first() {
                Some(&OK) => return Ok(()),
                Some(&END) => {
                    let switch: AuthSwitchRequest = ParseBuf(&packet).parse(())?;
                    (procedure, login.scramble) =
                        (login.begin(&switch.auth_plugin())?, switch.plugin_data().into());
                    login.answer(&mut procedure, &login.scramble)?
                }
                _ => {
                    login.answer(&mut procedure, packet.strip_prefix(&[MORE]).unwrap_or(&packet))?
                }
            };
            answer.into_iter().try_for_each(|answer| self.send(&answer))?;
        }
    }
}

impl AuthContext<'_> {
    fn begin(&self, plugin: &AuthPlugin) -> Result<AuthProc, FollowError> {
        if *plugin == AuthPlugin::MysqlClearPassword && !self.has_tls && !self.is_unix {
            return Err(FollowError::unfit(
                "the server asks for the password in the clear; use TLS",
            ));
        }
        AuthProc::init(plugin)
            .map_err(|error| FollowError::unfit(format!("cannot log in: {error}")))
    }

    fn answer(
        &self,
        procedure: &mut AuthProc,
        challenge: &[u8],
    ) -> Result<Option<Vec<u8>>, FollowError> {
        let response = procedure
            .run(self, challenge)
            .map_err(|error| FollowError::unfit(format!("cannot log in: {error}")))?;
        Ok(response.data().map(Vec::from))
    }
}

impl Context for &AuthContext<'_> {
    fn pass(&self) -> &[u8] {
        self.database.password.as_deref().unwrap_or_default()
    }

    fn is_ipc_transport(&self) -> bool {
        self.is_unix
    }

    fn is_tls_transport(&self) -> bool {
        self.has_tls
    }

    fn scramble(&self) -> &[u8] {
        &self.scramble
    }

    fn server_key_pem(&self) -> Option<&[u8]> {
        None
    }
}

/// Whether the packet ends a list of columns or rows.
pub fn is_end(packet: &[u8]) -> bool {
    packet.first() == Some(&END) && packet.len() < 9
}

pub fn serialized(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}

/// A number in MySQL's packed form.
pub fn packed(input: &mut &[u8]) -> Result<usize, FollowError> {
    Ok(match input.try_get_u8()? {
        0xfc => input.try_get_uint_le(2)?,
        0xfd => input.try_get_uint_le(3)?,
        0xfe => input.try_get_uint_le(8)?,
        small => small.into(),
    } as usize)
}

/// Bytes that follow their packed count.
pub fn counted<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], FollowError> {
    let count = packed(input)?;
    take(input, count)
}

import asyncio
import ssl

from berth.serving.certificates import Authority
from berth.serving.recorder_keys import mutual_tls
from berth.webhook.certificate import CertificateFiles, reloading_context


def test_a_client_is_recognised_after_its_authority_arrives_and_after_a_renewal(tmp_path):
    files, ours, proxys = CertificateFiles(tmp_path / "crt", tmp_path / "key"), Authority("ours"), Authority("proxy")
    client = mutual_tls(ssl.PROTOCOL_TLS_CLIENT, proxys.client("front-proxy", "berth"), ours.certificate)

    def renew():
        identity = ours.server("webhook", "127.0.0.1")
        files.certificate.write_bytes(identity.certificate)
        files.key.write_bytes(identity.key)

    def answer(_, writer):
        writer.write(f"{writer.get_extra_info('peercert')}\n".encode())
        writer.close()

    async def check():
        renew()
        authority = ""
        tls = reloading_context(files, lambda: authority)
        authority = proxys.certificate.decode()
        async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=tls) as server, asyncio.timeout(30):
            for _ in range(2):
                reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=client)
                assert b"front-proxy" in await reader.readline()
                writer.close()
                renew()

    asyncio.run(check())

// Outside Unity, the edge follows the events of the process.
#if !UNITY_5_3_OR_NEWER
using System;
using System.Net.NetworkInformation;

public static partial class Tideover
{
    static partial void FollowHost()
    {
        AppDomain.CurrentDomain.ProcessExit += (sender, arguments) => Shutdown();
        try
        {
            NetworkChange.NetworkAddressChanged += (sender, arguments) => NetworkChanged();
        }
        catch (Exception error) when (error is NetworkInformationException || error is NotSupportedException)
        {
            // The edge notices a new network by itself, only later.
            problems.Enqueue("INFO this system does not announce changes of network: " + error.Message);
        }
    }
}
#endif
